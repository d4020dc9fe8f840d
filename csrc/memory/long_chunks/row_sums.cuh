// Weighted sums of rows, of which each lane of a warp names one.
//
// Macros: VEC (columns for a lane).
#pragma once
#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int ROWS_IN_FLIGHT = 8;  // for each lane

// Read in place of an absent row, which takes fewer instructions than leaving its loads out.
alignas(16) __device__ const float ZERO_ROW[32 * VEC] = {};

// Each lane gives one row, or null, and its weight. Each group of ROW_LANES lanes takes some of the
// rows, and adds their vectors at `column` to its `sum`. visit(first, vectors) sees each batch.
// `column` is within the rows and under 32 * VEC: a lane past their end gives 0, and drops its sum.
template <int ROW_LANES, class T, class Visit>
void add_rows(float* sum, const T* row, float weight, int column, Visit visit) {
  struct alignas(16) Term {
    const T* row;
    float weight;
  };
  __shared__ Term terms_of_warp[WARPS_PER_BLOCK][32];
  Term* terms = terms_of_warp[threadIdx.x / 32];
  __syncwarp();
  terms[lane_id()] = {row ? row : (const T*)ZERO_ROW, weight};
  __syncwarp();

  constexpr int GROUPS = 32 / ROW_LANES;
  const unsigned present = ballot(row);
  terms += lane_id() / ROW_LANES;
  NO_UNROLL
  for (int first = 0; first < 32 && present >> first; first += ROWS_IN_FLIGHT * GROUPS) {
    Vec<T, VEC> vectors[ROWS_IN_FLIGHT];
    float weights[ROWS_IN_FLIGHT];
    UNROLL
    for (int j = 0; j < ROWS_IN_FLIGHT; j++) {
      const Term term = terms[first + j * GROUPS];
      vectors[j].load(term.row + column);
      weights[j] = term.weight;
    }
    __syncwarp();  // keeps the compiler from sinking a load to its use
    UNROLL
    for (int j = 0; j < ROWS_IN_FLIGHT; j++) {
      UNROLL
      for (int i = 0; i < VEC; i++) {
        sum[i] += weights[j] * vectors[j][i];
      }
    }
    visit(first, vectors);
  }
}

template <int ROW_LANES, class T>
void add_rows(float* sum, const T* row, float weight, int column) {
  add_rows<ROW_LANES>(sum, row, weight, column, [](int, Vec<T, VEC>*) {});
}

// The same for a whole warp, which also gives deliver(lane, dot) each row's product with `other`.
template <class T, class Other, class Deliver>
void add_rows_and_dot(float* sum, const T* row, float weight, int column, const Other& other,
                      Deliver deliver) {
  using Reduce = ReduceScatter<ROWS_IN_FLIGHT, 1>;
  add_rows<32>(sum, row, weight, column, [&](int first, Vec<T, VEC>* vectors) {
    float dots[ROWS_IN_FLIGHT] = {};
    UNROLL
    for (int j = 0; j < ROWS_IN_FLIGHT; j++) {
      UNROLL
      for (int c = 0; c < VEC; c++) {
        dots[j] += vectors[j][c] * other[c];
      }
    }
    Reduce::run(dots);
    if (lane_id() % (32 / ROWS_IN_FLIGHT) == 0) {
      deliver(first + Reduce::first(), dots[0]);
    }
  });
}
