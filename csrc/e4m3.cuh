// Conversions of float8_e4m3fn, two elements at a time. sm_80 has no instructions for them.
#pragma once
#include "common.cuh"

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
  const unsigned spread = (pair & 0xff) | (pair & 0xff00) << 8, size = spread & 0x7f007f;
  const unsigned nan = (size + 0x10001) & 0x800080, small = (spread ^ size) << 8 | (size | nan) << 7;
  return multiply_f16_pairs(small, 0x5c005c00);
}

inline unsigned round_to_e4m3(float x) {
  if (x != x) return 0x7f;
  // Adding 2^20 times the exponent's power of two rounds away all but three bits.
  const float size = fminf(fabsf(x), 448.f);
  const float shift = __uint_as_float(__float_as_uint(fmaxf(size, 0x1p-6f)) & 0x7f800000u) * 0x1p20f;
  return __float_as_uint(x) >> 31 << 7 | pack(f16{}, (size + shift - shift) / 256, 0.f) >> 7;
}
inline unsigned short round_to_e4m3_pair(float low,
    float high) { return round_to_e4m3(low) | round_to_e4m3(high) << 8; }
#endif

// Two e4m3 as two of a 16-bit type, exactly.
template <class T> unsigned widen(unsigned short pair) {
  const unsigned halves = e4m3_to_f16_pair(pair);
  return same<T, f16> ? halves : pack(T{}, unpack(f16{}, halves, 0), unpack(f16{}, halves, 1));
}

// Rounds N floats, clamped to the largest e4m3, and stores them with one access.
template <int N> void store_e4m3(e4m3* to, const float* x) {
  unsigned words[at_least(N / 4, 1)] = {};
  UNROLL for (int i = 0; i < N; i += 2) words[i / 4] |= unsigned(round_to_e4m3_pair(x[i], x[i + 1])) << i % 4 * 8;
  store_words<N>(to, words);
}
