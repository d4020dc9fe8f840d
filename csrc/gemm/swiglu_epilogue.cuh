// The epilogue of an expert's first product. A tile's columns are 128 of the gate and the same 128
// of up, so each lane has both, and each four lanes a whole block of a row. It applies SwiGLU,
// quantises that for the second product, and stores it from registers.
#pragma once
#include "gemm/accumulators.cuh"
#include "gemm/activation.cuh"
#include "gemm/scaling.cuh"

struct SwigluEpilogue {
  static constexpr int GROUPS = COLUMNS / 2 / 8;  // of eight columns, in the result

  void init() {}

  // Four lanes have two bytes each of every group. They trade them for two whole groups each.
  static void store_eight_groups(e4m3* to, const float (*pairs)[2], bool is_live) {
    unsigned words[4];
    UNROLL
    for (int j = 0; j < 4; j++) {
      words[j] = round_to_e4m3_pair(pairs[2 * j][0], pairs[2 * j][1]) |
                 unsigned(round_to_e4m3_pair(pairs[2 * j + 1][0], pairs[2 * j + 1][1])) << 16;
    }
    transpose_in_quad(words);
    const unsigned ordered[4] = {
        (words[0] & 0xffff) | words[1] << 16, (words[2] & 0xffff) | words[3] << 16,
        words[0] >> 16 | (words[1] & 0xffff0000), words[2] >> 16 | (words[3] & 0xffff0000)};
    if (is_live) {
      store_words<16>(to + lane_id() % 4 * 16, ordered);
    }
  }

  static void store(const Accumulators& acc, const Tile& tile, const Strided<e4m3, 1>& data,
                    const Strided<float, 2>& scales) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      float hidden[GROUPS][2];
      float amax = 0.f;
      UNROLL
      for (int i = 0; i < 2 * GROUPS; i++) {
        hidden[i / 2][i % 2] = swiglu(acc[i / 2][half][i % 2], acc[GROUPS + i / 2][half][i % 2]);
        amax = max_keeping_nan(amax, fabsf(hidden[i / 2][i % 2]));
      }
      const float scale = ScaleRule().scale_for(amax_across<4>(amax));
      const float reciprocal = 1.f / scale;
      UNROLL
      for (int i = 0; i < 2 * GROUPS; i++) {
        hidden[i / 2][i % 2] *= reciprocal;
      }

      const int row = tile.token + lane_row(half);
      UNROLL
      for (int first = 0; first < GROUPS; first += 8) {
        store_eight_groups(data.at(row) + tile.weight + first * 8, hidden + first,
                           row < tile.token_end);
      }
      if (row < tile.token_end && lane_id() % 4 == 0) {
        scales(row, tile.weight / SCALE_BLOCK) = scale;
      }
    }
  }

  void finish(const Tile&, int) {}

  template <class Output>
  void run_store_warp(int, const Output&, int) {}
};
