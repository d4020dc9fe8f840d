// The floating-point types, and conversions between them.
#pragma once
#include "common/base.cuh"
#include "common/ptx.cuh"

struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};
struct e4m3 {
  unsigned char bits;
};

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
constexpr unsigned FLOAT_EXPONENT_BITS = 0x7f800000u;
constexpr unsigned FLOAT_MANTISSA_BITS = 0x007fffffu;
constexpr unsigned MINUS_INFINITY_BITS = 0xff800000u;

inline float not_a_number() { return __uint_as_float(0x7fc00000u); }
inline float minus_infinity() { return __uint_as_float(MINUS_INFINITY_BITS); }
inline bool is_finite(float x) { return fabsf(x) < __uint_as_float(FLOAT_EXPONENT_BITS); }
inline float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// The element in one half of a 32-bit word. A float fills the word.
template <class T>
float unpack(unsigned word, int half) {
  if constexpr (is_same<T, f16>) {
    return f16_bits_to_float(word >> 16 * half);
  } else if constexpr (is_same<T, bf16>) {
    return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  } else {
    return __uint_as_float(word);
  }
}

// The word that holds two rounded elements, or one float.
template <class T>
unsigned pack(float low, float high) {
  if constexpr (is_same<T, f16>) {
    return round_to_f16_pair(low, high);
  } else if constexpr (is_same<T, bf16>) {
    return round_to_bf16_pair(low, high);
  } else {
    return __float_as_uint(low);
  }
}

// For each element of two such words, the larger magnitude or a NaN, with any sign. From sm_86 on.
template <class T>
unsigned larger_magnitudes(unsigned a, unsigned b) {
  return is_same<T, f16>    ? max_abs_f16_pairs(a, b)
         : is_same<T, bf16> ? max_abs_bf16_pairs(a, b)
                            : max_abs_f32(a, b);
}

inline float to_float(float x) { return x; }
template <class T>
float to_float(T x) {
  return unpack<T>(x.bits, 0);
}

template <class T>
T from_float(float x) {
  if constexpr (is_same<T, float>) {
    return x;
  } else {
    return {(unsigned short)pack<T>(x, 0.f)};
  }
}
