// How a tile lies on the tensor cores. Its rows are the tokens and its columns the weights. With
// SWAP_AB it is the reverse, so that a few tokens pad only to 8 and not to 64.
//
// Macros: those of scheduler.cuh; SWAP_AB.
#pragma once
#include "gemm/scheduler.cuh"

constexpr int ROWS = SWAP_AB ? BLOCK_N : BLOCK_M;
constexpr int COLUMNS = SWAP_AB ? BLOCK_M : BLOCK_N;

// Each consumer warpgroup owns 64 rows.
constexpr int CONSUMERS = ROWS / 64;

// A lane's accumulators: for each 8 columns, two neighbouring ones in each of two rows.
using Accumulators = float[COLUMNS / 8][2][2];

inline int lane_row(int half) { return threadIdx.x / 32 * 16 + lane_id() / 4 + half * 8; }
inline int lane_column(int j) { return j * 8 + lane_id() % 4 * 2; }

// Calls visit(accumulator, which of the lane's two rows, column).
template <class Visit>
void for_each_accumulator(Accumulators& acc, Visit visit) {
  UNROLL
  for (int j = 0; j < COLUMNS / 8; j++) {
    UNROLL
    for (int i = 0; i < 4; i++) {
      visit(acc[j][i / 2][i % 2], i / 2, lane_column(j) + i % 2);
    }
  }
}
