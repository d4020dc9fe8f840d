// How values become e4m3: the scale that follows from their largest magnitude, amax.
#pragma once
#include "common/e4m3.cuh"
#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int SCALE_BLOCK = 128;             // values along K that share a scale
constexpr float LEAST_MIN_AMAX = 0x1p-117f;  // as in gemm/inputs.py

struct ScaleRule {
  float min_amax = LEAST_MIN_AMAX;
  bool pow2 = false;

  float scale_for(float amax) const {
    const float scale = is_finite(amax) ? fmaxf(amax, min_amax) / E4M3_MAX : not_a_number();
    if (pow2 && scale == scale) {
      return __uint_as_float((__float_as_uint(scale) + FLOAT_MANTISSA_BITS) & FLOAT_EXPONENT_BITS);
    }
    return scale;
  }
};

// One correction makes a product with the reciprocal round as the division would.
inline float divide(float x, float divisor, float reciprocal) {
  const float estimate = x * reciprocal;
  return fmaf(-reciprocal, fmaf(estimate, divisor, -x), estimate);
}

// Over each LANES neighbouring lanes.
template <int LANES>
float amax_across(float amax) {
  UNROLL
  for (int step = 1; step < LANES; step *= 2) {
    amax = max_keeping_nan(amax, shfl_xor(amax, step));
  }
  return amax;
}

// Each 16 lanes hold one block of a row. Divides their values by its scale, and returns that.
inline float scale_row_block(float (&x)[8]) {
  float amax = 0.f;
  UNROLL
  for (int c = 0; c < 8; c++) {
    amax = max_keeping_nan(amax, fabsf(x[c]));
  }
  const float scale = ScaleRule().scale_for(amax_across<SCALE_BLOCK / 8>(amax));
  const float reciprocal = 1.f / scale;
  UNROLL
  for (int c = 0; c < 8; c++) {
    x[c] = divide(x[c], scale, reciprocal);
  }
  return scale;
}

// Stores a lane's eight of such values, from `column` on. The block's first lane stores the scale.
inline void store_row_block(const Strided<e4m3, 1>& data, const Strided<float, 2>& scales, i64 row,
                            int column, const float (&x)[8], float scale) {
  store_e4m3<8>(data.at(row) + column, x);
  if (column % SCALE_BLOCK == 0) {
    scales(row, column / SCALE_BLOCK) = scale;
  }
}

// Eight neighbouring values of any float type. Zeros unless loaded.
template <class T>
struct Eight {
  static constexpr int VEC = 16 / sizeof(T);
  static constexpr int WORDS = 8 * sizeof(T) / 4;
  Vec<T, VEC> parts[8 / VEC];

  void load(const T* from, bool predicate) {
    UNROLL
    for (int i = 0; i < 8 / VEC; i++) {
      parts[i].load_streaming(from + i * VEC, predicate);
    }
  }

  void set(const float (&x)[8]) {
    UNROLL
    for (int i = 0; i < 8 / VEC; i++) {
      parts[i].set(x + i * VEC);
    }
  }

  float operator[](int i) const { return parts[i / VEC][i % VEC]; }

  // These two work on packed values. They keep a NaN, and leave the signs unspecified.
  void keep_larger_magnitudes(const Eight& other) {
    UNROLL
    for (int i = 0; i < WORDS; i++) {
      parts[i / 4].words[i % 4] = larger_magnitudes<T>(word(i), other.word(i));
    }
  }

  float largest_in_magnitude() const {
    unsigned largest = word(0);
    UNROLL
    for (int i = 1; i < WORDS; i++) {
      largest = larger_magnitudes<T>(largest, word(i));
    }
    if constexpr (sizeof(T) == 2) {
      largest = larger_magnitudes<T>(largest, largest >> 16);
    }
    return unpack<T>(largest, 0);
  }

  unsigned word(int i) const { return parts[i / 4].words[i % 4]; }
};
