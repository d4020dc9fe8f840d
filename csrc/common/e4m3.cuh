// Conversions of float8_e4m3fn, two elements at a time. sm_80 has no instructions for them.
#pragma once
#include "common/numeric.cuh"

constexpr float E4M3_MAX = 448.f;

#if __CUDA_ARCH__ >= 890

inline unsigned e4m3_to_f16_pair(unsigned short pair) {
  unsigned bits;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(pair));
  return bits;
}

inline unsigned short round_to_e4m3_pair(float low, float high) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

#else

// With its exponent under float16's, an e4m3 reads as a 256th of itself, subnormals too.
inline unsigned e4m3_to_f16_pair(unsigned short pair) {
  constexpr unsigned TWO_TIMES_256 = 0x5c005c00;
  const unsigned spread = (pair & 0xff) | (pair & 0xff00) << 8;
  const unsigned magnitudes = spread & 0x7f007f;
  const unsigned signs = spread ^ magnitudes;
  const unsigned nans =
      (magnitudes + 0x10001) & 0x800080;  // 0x7f carries into the top exponent bit
  return multiply_f16_pairs(signs << 8 | (magnitudes | nans) << 7, TWO_TIMES_256);
}

inline unsigned round_to_e4m3(float x) {
  constexpr float SMALLEST_NORMAL = 0x1p-6f;
  if (x != x) {
    return 0x7f;
  }
  const float magnitude = fminf(fabsf(x), E4M3_MAX);
  // Adding 2^20 times the exponent's power of two rounds away all but three bits.
  const unsigned exponent =
      __float_as_uint(fmaxf(magnitude, SMALLEST_NORMAL)) & FLOAT_EXPONENT_BITS;
  const float shift = __uint_as_float(exponent) * 0x1p20f;
  const float rounded = magnitude + shift - shift;
  return __float_as_uint(x) >> 31 << 7 | pack<f16>(rounded / 256, 0.f) >> 7;
}

inline unsigned short round_to_e4m3_pair(float low, float high) {
  return round_to_e4m3(low) | round_to_e4m3(high) << 8;
}

#endif

// Two e4m3 as two of a 16-bit type, exactly.
template <class T>
unsigned upcast_e4m3_pair(unsigned short pair) {
  const unsigned halves = e4m3_to_f16_pair(pair);
  return is_same<T, f16> ? halves : pack<T>(unpack<f16>(halves, 0), unpack<f16>(halves, 1));
}

// Rounds N floats, clamped to the largest e4m3, and stores them with one access.
template <int N>
void store_e4m3(e4m3* to, const float* x) {
  unsigned words[const_max(N / 4, 1)] = {};
  UNROLL
  for (int i = 0; i < N; i += 2) {
    words[i / 4] |= unsigned(round_to_e4m3_pair(x[i], x[i + 1])) << i % 4 * 8;
  }
  store_words<N>(to, words);
}
