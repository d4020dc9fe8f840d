// The shape of a product key, which is fixed when a kernel is compiled.
#pragma once
#include "common/tensor.cuh"
#include "common/warp.cuh"

struct ProductKey {
  static constexpr int K = KEPT_SLOTS;            // of each row
  static constexpr int SIZES[] = {FACTOR_SIZES};  // each factor's columns
  static constexpr int FACTORS = sizeof(SIZES) / sizeof(SIZES[0]);

  // Where a factor starts in a row of scores. With FACTORS, the length of that row.
  static constexpr i64 first_column(int factor) {
    i64 column = 0;
    for (int f = 0; f < factor; f++) {
      column += SIZES[f];
    }
    return column;
  }
};

constexpr int K = ProductKey::K;
