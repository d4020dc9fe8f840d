// The main loop of a consumer warpgroup of gemm.cu. The tensor cores sum FP8 products in few bits,
// so each k-block's product is promoted: scaled, and added to float32 accumulators. While one
// consumer promotes, the tensor cores work for the other.
#pragma once
#include "gemm/shared_storage.cuh"

// A lane's distinct scales: of its rows, and of its columns in one wave.
constexpr int ROW_SCALES = Config::SWAP_AB && Config::MODE != WGRAD ? 1 : 2;
constexpr int COLUMN_SCALES = COLUMNS_PER_SCALE == 1 ? WGMMA_N / 4 : WGMMA_N / COLUMNS_PER_SCALE;

// Issuing a wgmma waits for the tensor cores, so each instruction after a wave's last one lengthens
// the loop. The scales are therefore read between two of its four: after this one, as timed.
constexpr int PRELOAD_AFTER = WGMMA_N <= 128 ? 0 : 1;

using ColumnScales = float[COLUMN_SCALES];
using Scales = ColumnScales[ROW_SCALES];
using Product = float[WGMMA_N / 2];

struct Mainloop {
  SharedStorage& shared;
  PipelineState<STAGES>& pipe;
  unsigned row_descriptor;  // of stage 0
  unsigned column_descriptor;

  // Both blocks of a multicast pair write each stage, so both hear that it is empty.
  void release_stage() {
    if constexpr (Config::MULTICAST == 1) {
      pipe.consumer_release();
    } else {
      __syncwarp();
      if (lane_id() < Config::MULTICAST) {
        cluster_arrive(pipe.empty(), lane_id());
      }
      pipe.advance();
    }
  }

  bool has_next_landed() const {
    PipelineState<STAGES> next = pipe;
    next.advance();
    return next.full().test_wait(next.phase);
  }

  // Starts the k-th of a k-block's four wgmma. The row and column count from the consumer's first.
  void multiply(Product& product, int stage, int row, int column, int k) const {
    constexpr int LINE_STRIDE = SwizzledTile<1>::DESCRIPTOR_STRIDE;
    constexpr int K_STRIDE = 2;  // one wgmma's 32 bytes, in a descriptor's units
    const unsigned rows = row_descriptor + (stage * ROWS + row) * LINE_STRIDE + k * K_STRIDE;
    const unsigned columns =
        column_descriptor + (stage * COLUMNS + column) * LINE_STRIDE + k * K_STRIDE;
    // A is the tokens and B the weights, or the reverse with SWAP_AB.
    wgmma<e4m3>(product, rows, columns, /*accumulate=*/k);
  }

  void read_column_scales(ColumnScales& scales, int stage, int first_column) const {
    UNROLL
    for (int i = 0; i < COLUMN_SCALES; i++) {
      const int unpermuted = COLUMNS_PER_SCALE == 1 ? lane_column(0) + i : i;
      const int at = PERMUTED_SCALES ? i / 4 * 16 + lane_id() % 4 * 4 + i % 4 : unpermuted;
      scales[i] = shared.column_scales[stage][first_column / COLUMNS_PER_SCALE + at];
    }
  }

  static void multiply_scales(Scales& scales, const float (&row_scales)[ROW_SCALES]) {
    UNROLL
    for (int half = ROW_SCALES - 1; half >= 0; half--) {
      UNROLL
      for (int i = 0; i < COLUMN_SCALES; i++) {
        scales[half][i] = scales[0][i] * row_scales[half];
      }
    }
  }

  static void promote(Accumulators& acc, const Product& product, const Scales& scales,
                      int first_column) {
    UNROLL
    for (int j = 0; j < WGMMA_N / 8; j++) {
      UNROLL
      for (int i = 0; i < 4; i++) {
        const int scale_column = COLUMNS_PER_SCALE == 1 ? j * 2 + i % 2 : j * 8 / COLUMNS_PER_SCALE;
        float& sum = acc[first_column / 8 + j][i / 2][i % 2];
        sum = fmaf(scales[i / 2 % ROW_SCALES][scale_column], product[j * 4 + i], sum);
      }
    }
  }

  // Adds one k-block to `acc`, and releases its stage. Returns whether the next one has landed.
  bool multiply_k_block(Accumulators& acc) {
    const int stage = pipe.stage;
    float row_scales[ROW_SCALES];
    bool next_has_landed;
    UNROLL
    for (int first_column = 0; first_column < COLUMNS; first_column += WGMMA_N) {
      const bool is_last_wave = first_column + WGMMA_N == COLUMNS;
      Product product;
      Scales scales;
      fence_operand(product);
      wgmma_fence();
      UNROLL
      for (int k = 0; k < 4; k++) {
        multiply(product, stage, 0, first_column, k);
        if (k != PRELOAD_AFTER) {
          continue;
        }
        if (first_column == 0) {
          UNROLL
          for (int half = 0; half < ROW_SCALES; half++) {
            row_scales[half] = shared.row_scales[stage][lane_row(half)];
          }
        }
        read_column_scales(scales[0], stage, first_column);
        if (is_last_wave) {
          next_has_landed = has_next_landed();
        }
      }
      wgmma_commit();
      multiply_scales(scales, row_scales);
      fence_operand(scales);
      wgmma_wait<0>();
      fence_operand(product);
      if (is_last_wave) {
        release_stage();
      }
      promote(acc, product, scales, first_column);
    }
    return next_has_landed;
  }

  // The next tile's k-blocks, or -1. Through a shuffle, the compiler knows that loops are uniform.
  int wait_for_tile() {
    pipe.consumer_wait();
    return shfl(shared.tiles[pipe.stage].k_blocks, 0);
  }
};

// Adds a tile's k-blocks to `acc`, with any kind of Mainloop. The first of them has landed.
template <class Loop>
void multiply_tile(Loop& loop, Accumulators& acc, int k_blocks) {
  if (k_blocks == 0) {
    loop.release_stage();
  }
  bool has_landed = true;
  NO_UNROLL
  for (int i = 0; i < k_blocks; i++) {
    if (!has_landed) {
      loop.pipe.consumer_wait();
    }
    has_landed = loop.multiply_k_block(acc);
  }
}
