// The residuals u, as the forward keeps them for the backward: in 16 bits each, but with more
// precision than bfloat16 and more range than float16.
//
// Four neighbouring values share 64 bits. Each is a 14-bit integer, and the two bits below each
// integer hold a quarter of their common exponent.
#pragma once
#include "memory/short_chunks/slab.cuh"

struct Residual {
  static constexpr int INTEGER_BITS = 14;
  static constexpr int MAX_INTEGER = (1 << (INTEGER_BITS - 1)) - 1;
  static constexpr unsigned NOT_FINITE = 255;  // as the exponent

  Vec<f16, VEC> packed;  // only as bits

  static Residual of(const Piece& u) {
    Residual result;
    UNROLL
    for (int quad = 0; quad < VEC / 4; quad++) {
      const float* x = u.x + 4 * quad;
      unsigned exponent = INTEGER_BITS;  // so that the unit is a normal float
      UNROLL
      for (int i = 0; i < 4; i++) {
        exponent = max(exponent, __float_as_uint(fabsf(x[i])) >> 23);
      }
      const float per_unit = __uint_as_float((254 - unit_exponent(exponent)) << 23);
      UNROLL
      for (int i = 0; i < 4; i++) {
        const int integer = max(min(__float2int_rn(x[i] * per_unit), MAX_INTEGER), -MAX_INTEGER);
        const unsigned bits = (unsigned(integer) << 2 | (exponent >> 2 * i & 3)) & 0xffff;
        result.packed.words[2 * quad + i / 2] |= bits << 16 * (i % 2);
      }
    }
    return result;
  }

  Piece value() const {
    Piece u;
    UNROLL
    for (int quad = 0; quad < VEC / 4; quad++) {
      int halves[4];
      unsigned exponent = 0;
      UNROLL
      for (int i = 0; i < 4; i++) {
        halves[i] = short(packed.words[2 * quad + i / 2] >> 16 * (i % 2));
        exponent |= (halves[i] & 3) << 2 * i;
      }
      const unsigned unit_bits = unit_exponent(max(exponent, unsigned(INTEGER_BITS))) << 23;
      const float unit = exponent == NOT_FINITE ? not_a_number() : __uint_as_float(unit_bits);
      UNROLL
      for (int i = 0; i < 4; i++) {
        u.x[4 * quad + i] = (halves[i] >> 2) * unit;
      }
    }
    return u;
  }

  void load(const f16* from, bool predicate) { packed.load_streaming(from, predicate); }
  void store(f16* to) const { store_words<2 * VEC>(to, packed.words); }

 private:
  // Of the float that the integer 1 stands for. Both exponents are biased.
  static unsigned unit_exponent(unsigned exponent) { return exponent - (INTEGER_BITS - 2); }
};
