// Warp collectives: shuffles, reductions and scans.
#pragma once
#include "common/base.cuh"
#include "common/ptx.cuh"

constexpr unsigned ALL_LANES = ~0u;

// Kernels that give each warp a job of its own are launched by `Kernel.over_warps`, in blocks of
// this many.
constexpr int WARPS_PER_BLOCK = 4;

inline int lane_id() { return threadIdx.x % 32; }
inline unsigned global_warp_id() { return blockIdx.x * WARPS_PER_BLOCK + threadIdx.x / 32; }
inline unsigned lanes_below() { return (1u << lane_id()) - 1; }
inline unsigned ballot(bool x) { return __ballot_sync(ALL_LANES, x); }

template <class T>
T shfl(T x, int lane) {
  return __shfl_sync(ALL_LANES, x, lane);
}

template <class T>
T* shfl(T* x, int lane) {
  return (T*)shfl((u64)x, lane);
}

template <class T>
T shfl_xor(T x, int mask) {
  return __shfl_xor_sync(ALL_LANES, x, mask);
}

// Word j of lane c becomes word c of lane j, among the four lanes that share a row.
inline void transpose_in_quad(unsigned (&words)[4]) {
  UNROLL
  for (int step = 1; step < 4; step *= 2) {
    const bool upper = lane_id() & step;
    UNROLL
    for (int j = 0; j < 4; j++) {
      if (!(j & step)) {
        const unsigned received = shfl_xor(upper ? words[j] : words[j + step], step);
        words[j] = upper ? received : words[j];
        words[j + step] = upper ? words[j + step] : received;
      }
    }
  }
}

// Sums each of N values over the lanes that are equal modulo STRIDE, and scatters the sums among
// those lanes. Every shuffle halves what a lane keeps, so it takes fewer than N whole reductions.
template <int N, int STRIDE>
struct ReduceScatter {
  // A lane ends with KEPT sums, in x[0], x[1], ...: those from number `first()` on.
  static constexpr int KEPT = const_max(N * STRIDE / 32, 1);
  static int first() { return lane_id() / STRIDE * STRIDE * N / 32; }

  template <int STEP = 16>
  static void run(float* x) {
    if constexpr (STEP >= STRIDE) {
      const bool upper = lane_id() & STEP;
      UNROLL
      for (int i = 0; i < N / 2; i++) {
        x[i] = (upper ? x[i + N / 2] : x[i]) + shfl_xor(upper ? x[i] : x[i + N / 2], STEP);
      }
      if constexpr (N == 1) {
        x[0] += shfl_xor(x[0], STEP);
      }
      ReduceScatter<const_max(N / 2, 1), STRIDE>::template run<STEP / 2>(x);
    }
  }
};

inline float warp_sum(float x) {
  ReduceScatter<1, 1>::run(&x);
  return x;
}

// Inclusive prefix sums across the lanes, which restart wherever `is_first` is set. `carry` joins
// successive calls.
template <class T>
T segmented_scan(T x, bool is_first, T& carry) {
  const int lane = lane_id();
  const unsigned starts = ballot(is_first) & (lanes_below() * 2 + 1);
  const int lanes_before = starts ? lane - (31 - __clz(starts)) : lane;
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const T earlier = shfl(x, lane - step);
    if (step <= lanes_before) {
      x += earlier;
    }
  }
  if (!starts) {
    x += carry;
  }
  carry = shfl(x, 31);
  return x;
}

template <class T>
T inclusive_scan(T x, T& carry) {
  return segmented_scan(x, false, carry);
}

// The same across a block of BLOCK_THREADS. Before the next call, they must pass another barrier.
template <int BLOCK_THREADS>
int block_inclusive_scan(int x, int& carry) {
  __shared__ int total_of_warp[BLOCK_THREADS / 32];
  int warp_total = 0;
  const int in_warp = inclusive_scan(x, warp_total);
  if (lane_id() == 0) {
    total_of_warp[threadIdx.x / 32] = warp_total;
  }
  __syncthreads();
  const int warp_end =
      inclusive_scan(lane_id() < BLOCK_THREADS / 32 ? total_of_warp[lane_id()] : 0, carry);
  return shfl(warp_end, threadIdx.x / 32) - warp_total + in_warp;
}
