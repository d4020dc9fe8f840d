// How a tile lies on the tensor cores. Its rows are the tokens and its columns the weights. With
// SWAP_AB it is the reverse, so that a few tokens pad only to 8 and not to 64.
#pragma once
#include "gemm/scheduler.cuh"

constexpr int ROWS = Config::SWAP_AB ? Config::BLOCK_N : Config::BLOCK_M;
constexpr int COLUMNS = Config::SWAP_AB ? Config::BLOCK_M : Config::BLOCK_N;

// Each consumer warpgroup owns 64 rows. With SPLIT_COLUMNS it owns half the columns instead, in two
// bands of 64 rows: wgrad_mainloop.cuh says why.
constexpr int CONSUMERS = ROWS / 64;
constexpr bool SPLIT_COLUMNS =
    Config::MODE == WGRAD && Config::BLOCK_M == 128 && Config::BLOCK_N >= 128;
constexpr int OWN_COLUMNS = SPLIT_COLUMNS ? COLUMNS / 2 : COLUMNS;

// A lane's accumulators: for each 8 columns, two neighbouring ones in each of two rows. A lower
// band follows the upper.
using Accumulators = float[COLUMNS / 8][2][2];

// Where a warp's 16 x 8 values of acc[j] start in the tile.
inline int warp_row(int j) {
  return SPLIT_COLUMNS ? threadIdx.x / 32 % 4 * 16 + j * 8 / OWN_COLUMNS * 64
                       : threadIdx.x / 32 * 16;
}
inline int warp_column(int j) {
  return (SPLIT_COLUMNS ? threadIdx.x / 128 * OWN_COLUMNS : 0) + j * 8 % OWN_COLUMNS;
}

inline int lane_row(int half, int j = 0) { return warp_row(j) + lane_id() / 4 + half * 8; }
inline int lane_column(int j) { return warp_column(j) + lane_id() % 4 * 2; }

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
