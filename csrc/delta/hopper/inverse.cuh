// Inverts I + A for a strictly lower triangular A of 64 x 64, in one warpgroup.
//
// Each warp inverts its 16 x 16 square on the diagonal by substitution. It then finds the rest of
// its band of rows, from right to left, on the tensor cores. Every operand is two 16-bit terms.
#pragma once
#include "delta/hopper/tile.cuh"

// A warp's square of 16 x 16, as the sum of its rounding and of what that leaves.
struct Split {
  unsigned high[4], low[4];

  static Split of(const float* values) {
    Split split;
    UNROLL
    for (int i = 0; i < 4; i++) {
      const unsigned high = split.high[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
      split.low[i] = pack<Element>(values[2 * i] - unpack<Element>(high, 0),
                                   values[2 * i + 1] - unpack<Element>(high, 1));
    }
    return split;
  }
};

struct Inversion {
  // A below the diagonal squares, and their inverses on it.
  Tile high, low;
  alignas(16) float diagonal[BANDS][16][24];  // the rows are padded to spread over the banks

  // Takes a square of the warp's band of A, from its accumulator.
  void set(int band, const float (&values)[8]) {
    if (band == own_band()) {
      UNROLL
      for (int i = 0; i < 8; i += 2) {
        float* pair = &diagonal[band][own_row(half_of(i)) % 16][own_column(i)];
        *(float2*)pair = {values[i], values[i + 1]};
      }
    } else {
      const Split split = Split::of(values);
      stmatrix<false>(in_square(high, own_band(), band), split.high);
      stmatrix<false>(in_square(low, own_band(), band), split.low);
    }
  }

  // Two lanes find each row, and store one term each.
  void invert_diagonal() {
    __syncwarp();
    const int row = lane_id() % 16;
    float x[16];
    UNROLL
    for (int s = 0; s < 16; s++) {
      x[s] = s == row;
    }
    UNROLL
    for (int j = 15; j > 0; j--) {
      UNROLL
      for (int first = 0; first < j; first += 4) {
        const float4 loaded = *(const float4*)&diagonal[own_band()][j][first];
        const float a[] = {loaded.x, loaded.y, loaded.z, loaded.w};
        UNROLL
        for (int s = first; s < const_min(first + 4, j); s++) {
          x[s] = fmaf(-x[j], a[s - first], x[s]);
        }
      }
    }
    UNROLL
    for (int piece = 0; piece < 2; piece++) {
      const Split split = Split::of(x + piece * PIECE);
      const bool is_low = lane_id() >= 16;
      const auto term = [&](int i) {
        return __uint_as_float(is_low ? split.low[i] : split.high[i]);
      };
      void* to = (is_low ? low : high).at(16 * own_band() + row, 32 * own_band() + 16 * piece);
      *(float4*)to = {term(0), term(1), term(2), term(3)};
    }
  }

  // sums += left @ a stored square, but for the product of the two low terms.
  void add_product(float (&sums)[8], const Split& left, int row_band, int column_band) {
    Split right;
    ldmatrix<4, true>(right.high, in_square(high, row_band, column_band));
    ldmatrix<4, true>(right.low, in_square(low, row_band, column_band));
    UNROLL
    for (int n = 0; n < 2; n++) {
      mma_sync<Element>(sums + 4 * n, left.low, right.high + 2 * n);
      mma_sync<Element>(sums + 4 * n, left.high, right.low + 2 * n);
      mma_sync<Element>(sums + 4 * n, left.high, right.high + 2 * n);
    }
  }

  // Calls `take(band, square)` for each of the warp's squares of the inverse. The warpgroup must
  // have passed a barrier since `invert_diagonal`.
  template <class Take>
  void substitute(Take take) {
    Split found[BANDS];
    UNROLL
    for (int j = BANDS - 1; j >= 0; j--) {
      if (j == own_band()) {
        ldmatrix<4, false>(found[j].high, in_square(high, j, j));
        ldmatrix<4, false>(found[j].low, in_square(low, j, j));
      } else if (j < own_band()) {
        float known[8] = {}, square[8] = {};
        UNROLL
        for (int i = j + 1; i < BANDS; i++) {
          if (i <= own_band()) {
            add_product(known, found[i], i, j);
          }
        }
        UNROLL
        for (int i = 0; i < 8; i++) {
          known[i] = -known[i];
        }
        add_product(square, Split::of(known), j, j);
        found[j] = Split::of(square);
      }
      if (j <= own_band()) {
        take(j, found[j]);
      }
    }
  }
};
