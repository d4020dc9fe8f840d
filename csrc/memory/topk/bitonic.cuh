// Bitonic sorting of the 32 * N keys in a warp's registers, where x[r] is key lane * N + r.
#pragma once
#include "common/warp.cuh"

// One step of the network: key i meets key i ^ MASK, and the larger goes first.
template <int MASK, class T, int N>
void compare_exchange(T (&x)[N]) {
  constexpr int TOP_BIT = MASK & ~(MASK >> 1);
  T other[N];
  UNROLL
  for (int r = 0; r < N; r++) {
    other[r] = MASK < N ? x[r ^ MASK % N] : shfl_xor(x[r ^ MASK % N], MASK / N);
  }
  UNROLL
  for (int r = 0; r < N; r++) {
    const bool goes_second = TOP_BIT < N ? r & TOP_BIT : lane_id() & TOP_BIT / N;
    x[r] = goes_second ? min(x[r], other[r]) : max(x[r], other[r]);
  }
}

// Orders each bitonic run of 2 * STEP keys.
template <int STEP, class T, int N>
void bitonic_merge(T (&x)[N]) {
  if constexpr (STEP > 0) {
    compare_exchange<STEP>(x);
    bitonic_merge<STEP / 2>(x);
  }
}

// Puts each run of RUN keys in descending order.
template <int RUN, int SORTED = 1, class T, int N>
void bitonic_sort(T (&x)[N]) {
  if constexpr (SORTED < RUN) {
    compare_exchange<2 * SORTED - 1>(x);
    bitonic_merge<SORTED / 2>(x);
    bitonic_sort<RUN, 2 * SORTED>(x);
  }
}

// Merges descending runs of 32 * KEPT keys in pairs, keeping the larger half of each pair, until
// one is left. Going through shared memory spreads what is kept over all the lanes.
template <class T, int KEPT, int N>
void keep_largest(T (&best)[KEPT], const T (&x)[N]) {
  if constexpr (N == KEPT) {
    UNROLL
    for (int r = 0; r < N; r++) {
      best[r] = x[r];
    }
  } else {
    constexpr int RUN = 32 * KEPT;
    __shared__ __align__(16) T exchanged[WARPS_PER_BLOCK][32 * N];
    T* all = exchanged[threadIdx.x / 32];
    __syncwarp();
    UNROLL
    for (int r = 0; r < N; r++) {
      all[lane_id() * N + r] = x[r];
    }
    __syncwarp();
    const unsigned own = lane_id() * N / 2;
    const unsigned first = own / RUN * 2 * RUN + own % RUN;
    const unsigned mirror = first ^ (2 * RUN - N / 2);
    T kept[N / 2];
    UNROLL
    for (int r = 0; r < N / 2; r++) {
      kept[r] = max(all[first + r], all[mirror + N / 2 - 1 - r]);
    }
    bitonic_merge<RUN / 2>(kept);
    keep_largest(best, kept);
  }
}
