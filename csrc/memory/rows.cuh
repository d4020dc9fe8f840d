// Weighted sums of rows that the lanes of a warp name. Macros: VEC (columns for a lane).
#pragma once
#include "memory/plan.cuh"

constexpr int BATCH = 8;  // loads that a lane has in flight

// Each lane brings one row, or null, and its weight. Groups of ACROSS lanes add every row's piece
// at `column` to their `sum`. `visit(first, pieces)` sees each batch of pieces.
template <int ACROSS, class T, class Visit>
void add_rows(float* sum, const T* row, float weight, int column, bool inside, Visit visit) {
  constexpr int GROUPS = 32 / ACROSS;
  const int group = lane_index() / ACROSS;
  const unsigned present = ballot(row);
  NO_UNROLL for (int first = 0; first < 32 && present >> first; first += BATCH * GROUPS) {
    Vec<T, VEC> pieces[BATCH];
    UNROLL for (int j = 0; j < BATCH; j++) {
      const T* from = from_lane(row, first + j * GROUPS + group);
      pieces[j].load(from + column, from && inside);
    }
    __syncwarp();  // keeps the compiler from sinking a load to its use
    UNROLL for (int j = 0; j < BATCH; j++) {
      const float scale = from_lane(weight, first + j * GROUPS + group);
      UNROLL for (int i = 0; i < VEC; i++) sum[i] += scale * pieces[j][i];
    }
    visit(first, pieces);
  }
}

// The same for a whole warp, which also gives `deliver(lane, dot)` each row's product with `other`.
template <class T, class Other, class Deliver>
void add_rows_and_dot(float* sum, const T* row, float weight, int column, bool inside, const Other& other,
    Deliver deliver) {
  add_rows<32>(sum, row, weight, column, inside, [&](int first, Vec<T, VEC>* pieces) {
    float dot[BATCH] = {};
    UNROLL for (int j = 0; j < BATCH; j++) UNROLL for (int c = 0; c < VEC; c++) dot[j] += pieces[j][c] * other[c];
    fold<BATCH, 1>(dot);
    if (lane_index() % (32 / BATCH) == 0) deliver(first + fold_start<BATCH, 1>(), dot[0]);
  });
}
