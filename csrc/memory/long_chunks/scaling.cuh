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

// The largest magnitude in an operand. long_chunks/matmul.py has the same.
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
  const int warp = threadIdx.x / 32;
  unsigned bits = __reduce_max_sync(ALL_LANES, __float_as_uint(x));
  if (lane_id() == 0) {
    of_warp[warp] = {first, bits};
  }
  __syncthreads();
  const OfWarp other = of_warp[lane_id() % WARPS_PER_BLOCK];
  const bool leads = warp == 0 || of_warp[warp - 1].first != first;
  bits = __reduce_max_sync(ALL_LANES, other.first == first ? other.bits : 0);
  if (lane_id() == 0 && leads && bits) {
    atomicMax((unsigned*)amax + first, bits);
  }
}
