// The main loop for wide tiles of a weight gradient, where each column has a scale of its own.
// Promoting then takes two instructions for an element, and reading the scales competes with wgmma
// for shared memory. So a consumer takes all the rows and half the columns, which halves its reads,
// and it promotes its upper band of 64 rows while the tensor cores multiply the lower.
#pragma once
#include "gemm/mainloop.cuh"

struct WgradMainloop : Mainloop {
  static constexpr int BANDS = 2;
  const int first_column = warpgroup_id() * OWN_COLUMNS;

  void start_band(Product& product, int band) const {
    fence_operand(product);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 4; k++) {
      multiply(product, pipe.stage, band * 64, 0, k);
    }
    wgmma_commit();
  }

  // With the row's scale first, each instruction reuses an operand of the one before it. That order
  // overflows only for rows with values past 1e33.
  static void promote_band(Accumulators& acc, Product& product, int band,
                           const float (&row_scales)[2], const ColumnScales& column_scales) {
    fence_operand(product);
    UNROLL
    for (int j = 0; j < WGMMA_N / 8; j++) {
      UNROLL
      for (int i = 0; i < 4; i++) {
        float& sum = acc[band * WGMMA_N / 8 + j][i / 2][i % 2];
        sum = fmaf(product[j * 4 + i] * row_scales[i / 2], column_scales[j * 2 + i % 2], sum);
      }
    }
  }

  // As Mainloop's.
  bool multiply_k_block(Accumulators& acc) {
    ColumnScales column_scales;
    read_column_scales(column_scales, pipe.stage, first_column);
    float row_scales[BANDS][2];
    UNROLL
    for (int i = 0; i < BANDS * 2; i++) {
      const int band = i / 2, half = i % 2;
      row_scales[band][half] = shared.row_scales[pipe.stage][lane_row(half, band * WGMMA_N / 8)];
    }

    Product upper, lower;
    start_band(upper, 0);
    const bool next_has_landed = has_next_landed();
    start_band(lower, 1);
    wgmma_wait<1>();
    promote_band(acc, upper, 0, row_scales[0], column_scales);
    wgmma_wait<0>();
    release_stage();
    promote_band(acc, lower, 1, row_scales[1], column_scales);
    return next_has_landed;
  }
};
