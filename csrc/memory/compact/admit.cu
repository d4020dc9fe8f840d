// The second of three steps before a prefill: decides whose claims fit.
// It is one block. Bound by latency.
#include "common/numeric.cuh"

struct Config {
  using Row = PLANNED;  // of `rows`
};

#include "memory/compact/allocator.cuh"

constexpr int THREADS = 512;

// A refused row's `wanted` becomes -1, and its status `refusal`. `served_rows` is `rows`, but with
// a row past the pool for each request that is not served, which so gets NaN.
KERNEL(THREADS)
admit(Allocator pool, Strided<const Config::Row, 1> rows, int requests, const i64* claim_count,
      i64* wanted, int refusal, i64* served_rows) {
  if (threadIdx.x == 0 && *claim_count > *pool.free_count) {
    int left = *pool.free_count;
    for (int row = 0; row < pool.P; row++) {
      if (wanted[row] > left) {
        wanted[row] = -1;
      } else {
        left -= wanted[row];
      }
    }
  }
  __syncthreads();
  for (int row = threadIdx.x; row < pool.P; row += THREADS) {
    pool.used[row] += max(int(wanted[row]), 0);
  }
  for (int i = threadIdx.x; i < requests; i += THREADS) {
    const i64 row = served_rows[i] = rows(i);
    if (!in_range(row, pool.P)) {
      continue;
    }
    if (pool.can_serve(row)) {
      pool.status[row] = wanted[row] < 0 ? refusal : READY;
    }
    if (wanted[row] < 0 || !pool.can_serve(row)) {
      served_rows[i] = pool.P;
    }
  }
}
