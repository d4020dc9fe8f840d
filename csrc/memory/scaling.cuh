// For 16-bit values the operands of the dense products are float16, whose range is small. So they
// are stored divided by a power of two, their scale, which follows from their largest magnitude.
#pragma once
#include "common/warp.cuh"

// The scale that stores `amax` below 2^BITS.
template <int BITS>
float scale_for(float amax) {
  constexpr int LARGEST_EXPONENT = 253;  // biased: its reciprocal is still a normal float
  const int exponent = __float_as_uint(amax) >> 23;
  return __uint_as_float(min(max(exponent + 1 - BITS, 1), LARGEST_EXPONENT) << 23);
}

// Raises *amax to the largest x >= 0 of the block. Such floats order as their bits do. Atomics on
// one line of L2 take turns, so one for each warp would bound the lighter kernels.
// All threads call it. Two calls use the same shared memory, so they need a barrier between them.
inline void raise_amax(float* amax, float x) {
  __shared__ unsigned of_warp[WARPS_PER_BLOCK];
  unsigned bits = __reduce_max_sync(ALL_LANES, __float_as_uint(x));
  if (lane_id() == 0) {
    of_warp[threadIdx.x / 32] = bits;
  }
  __syncthreads();
  bits = __reduce_max_sync(ALL_LANES, of_warp[lane_id() % WARPS_PER_BLOCK]);
  if (threadIdx.x == 0 && bits) {
    atomicMax((unsigned*)amax, bits);
  }
}
