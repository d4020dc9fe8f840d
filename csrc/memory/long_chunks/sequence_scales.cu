// For each token: out = sign * scales * factors, or NaN if `scales` is NaN anywhere in the token's
// sequence within its chunk. scaling.cuh says why. A block owns one chunk. Bound by latency.
//
// Macros: those of chunk.cuh; MAX_CHUNK.
#include "memory/long_chunks/chunk.cuh"

constexpr int THREADS = 256;
constexpr int PER_THREAD = MAX_CHUNK / THREADS;

// `factors` may be null.
KERNEL(THREADS)
sequence_scales(int C, const TokenInfo* tokens, const float* scales, const float* factors,
                float sign, float* out) {
  __shared__ bool has_nan[MAX_CHUNK];
  pdl_wait_then_launch();
  const i64 offset = i64(blockIdx.x) * C;
  int first[PER_THREAD];
  float scale[PER_THREAD];
  float factor[PER_THREAD];
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    const int t = min(i * THREADS + int(threadIdx.x), C - 1);
    first[i] = tokens[offset + t].first_in_chunk();
    scale[i] = scales[offset + t];
    factor[i] = factors ? factors[offset + t] : 1.f;
    has_nan[t] = false;
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    if (scale[i] != scale[i]) {
      has_nan[first[i]] = true;
    }
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    const int t = i * THREADS + threadIdx.x;
    if (t < C) {
      out[offset + t] = has_nan[first[i]] ? not_a_number() : sign * scale[i] * factor[i];
    }
  }
}
