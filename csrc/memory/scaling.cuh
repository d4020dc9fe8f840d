// For 16-bit values the operands of the dense products are float16, whose range is small. So they
// are stored divided by a power of two, their scale, which follows from their largest magnitude.
//
// The sequences that share a chunk must not affect each other, so each has a scale of its own. Its
// amax is gathered at its first token in the chunk, and its scale is then stored for every token.
//
// The products are block diagonal, but 0 * infinity would still cross from one block to the next.
// So the operand on the right is always finite: where it would not be, it holds zeros, and its
// scale is NaN. sequence_scales.cu spreads that NaN over the sequence.
#pragma once
#include "common/numeric.cuh"
#include "common/warp.cuh"

// The largest magnitude in an operand. chunk/matmul.py has the same.
template <class T>
constexpr float MAX_OPERAND = sizeof(T) == 2 ? 65504.f : 1e38f;

// The scale that stores `amax` below 2^BITS.
template <int BITS>
float scale_for(float amax) {
  constexpr int LARGEST_EXPONENT = 253;  // biased: its reciprocal is still a normal float
  const int exponent = __float_as_uint(amax) >> 23;
  return __uint_as_float(min(max(exponent + 1 - BITS, 1), LARGEST_EXPONENT) << 23);
}

// Exact, and with no branch that would hold up the loads after it.
inline float reciprocal_of_scale(float scale) {
  return __uint_as_float(2 * __float_as_uint(1.f) - __float_as_uint(scale));
}

// Raises amax[first] to the largest x >= 0 of this warp, whose token is in the sequence that starts
// at `first`. Such floats order as their bits do, with NaN last. Atomics on one line of L2 take
// turns, and one for each warp would bound the lighter kernels, so the block's warps combine first.
// All threads call it. Two calls use the same shared memory, so they need a barrier between them.
inline void raise_amax(float* amax, int first, float x) {
  struct alignas(8) OfWarp {
    int first;
    unsigned bits;
  };
  __shared__ OfWarp of_warp[WARPS_PER_BLOCK];
  const unsigned own_bits = __reduce_max_sync(ALL_LANES, __float_as_uint(x));
  if (lane_id() == 0) {
    of_warp[threadIdx.x / 32] = {first, own_bits};
  }
  __syncthreads();
  if (threadIdx.x >= WARPS_PER_BLOCK) {
    return;
  }
  OfWarp own = of_warp[threadIdx.x];
  bool leads = true;  // its sequence's warps
  UNROLL
  for (int warp = 0; warp < WARPS_PER_BLOCK; warp++) {
    const OfWarp other = of_warp[warp];
    if (other.first == own.first) {
      own.bits = max(own.bits, other.bits);
      leads &= warp >= threadIdx.x;
    }
  }
  if (leads && own.bits) {
    atomicMax((unsigned*)amax + own.first, own.bits);
  }
}
