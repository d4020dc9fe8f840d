// Stores rows of a wgmma accumulator (ptx_mma.cuh) straight from registers.
#pragma once
#include "common/tensor.cuh"
#include "common/warp.cuh"

// Row `half` of a lane's two, times `scale`, up to column `size`, which is a multiple of 8. All
// lanes call it, and the row may be null. A 16-bit one goes 16 bytes a lane.
template <class T, int SUMS>
void store_row(T* row, const float (&sums)[SUMS], int half, float scale, int size) {
  if constexpr (sizeof(T) == 2) {
    UNROLL
    for (int first = 0; first < 2 * SUMS; first += 32) {
      unsigned words[4];
      UNROLL
      for (int j = 0; j < 4; j++) {
        const float* pair = sums + first / 2 + j * 4 + half * 2;
        words[j] = pack<T>(pair[0] * scale, pair[1] * scale);
      }
      transpose_in_quad(words);
      const int column = first + lane_id() % 4 * 8;
      if (row && column < size) {
        store_words<16>(row + column, words);
      }
    }
  } else {
    UNROLL
    for (int first = 0; first < 2 * SUMS; first += 8) {
      const float* pair = sums + first / 2 + half * 2;
      const float scaled[2] = {pair[0] * scale, pair[1] * scale};
      if (row && first < size) {
        Vec<float, 2>::store(row + first + lane_id() % 4 * 2, scaled);
      }
    }
  }
}
