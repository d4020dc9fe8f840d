// Attention's two products, with keys on the long side of the tensor cores, so that a few query
// rows pad only to 8:
//   scores[64 keys x N] = K q^T        out[64 columns x N] += V^T p^T
// K, V, q and p all lie in shared memory. Hopper's wgmma reads them there. The portable mma.sync
// takes them through registers, where an e4m3 cache is widened. Both leave the same layout.
// Macros: Query, Cache; WGMMA.
#pragma once
#include "e4m3.cuh"
#include "pipeline.cuh"

constexpr bool NARROW = sizeof(Cache) == 1;
// An e4m3 is exact in float16, which keeps three more bits of a probability than bfloat16 does.
using Probability = Choice<NARROW, f16, Query>;

// The column of V that row g + 8 * half of a warp's result belongs to, among the warp's 16.
inline int value_column(int g, int half) { return NARROW ? 2 * g + half : g + 8 * half; }

// Adds the product of columns 64 * block and on of the cache's tile with `others`, which hold T.
template <class T, bool VALUES, int N> void multiply(float (&d)[N / 2], Panel<64>* tile, int block, Panel<N>* others) {
#if WGMMA
  const unsigned a = describe(tile) + block * 512, b = describe(others) + (VALUES ? 0 : block * N * 8);
  UNROLL for (int k = 0; k < 4; k++) wgmma<T, VALUES>(d, a + k * (VALUES ? 128 : 2), b + k * 2);
#else
  constexpr int SIZE = sizeof(Cache);
  const int lane = lane_index(), own = threadIdx.x / 32 % 4 * 16, start = block * 64 * SIZE % 128;
  Panel<N>& rows = others[VALUES ? 0 : block];
  Panel<64>& panel = tile[block * SIZE / 2];
  UNROLL for (int k = 0; k < 64; k += 16) {
    unsigned a[4], b[2], bytes[2];
    if constexpr (!NARROW) {
      if (VALUES) load_matrices<4, true>(a, panel.at(k + lane % 8 + lane / 16 * 8, own * 2 + lane / 8 % 2 * 16));
      else load_matrices<4, false>(a, panel.at(own + lane % 16, k * 2 + lane / 16 * 16));
    } else if constexpr (VALUES) {  // a word has two neighbouring columns of two keys
      load_matrices<2, true>(bytes, panel.at(k + lane % 16, start + own));
      UNROLL for (int i = 0; i < 4; i++) a[i] = widen<T>(__byte_perm(bytes[i / 2], 0, 0x3120) >> i % 2 * 16);
    } else {  // a word has four neighbouring columns, so q is read four at a time too
      load_matrices<2, false>(bytes, panel.at(own + lane % 16, start + k));
      UNROLL for (int i = 0; i < 4; i++) a[i] = widen<T>(bytes[i % 2] >> i / 2 * 16);
    }
    UNROLL for (int n = 0; n < N; n += 8) {
      if constexpr (NARROW && !VALUES) {
        const u64 four = *(const u64*)rows.at(n + lane / 4, k * 2 + lane % 4 * 8);
        b[0] = four, b[1] = four >> 32;
      } else {
        load_matrices<2, false>(b, rows.at(n + lane % 8, k * 2 + lane / 8 % 2 * 16));
      }
      mma(T{}, d + n / 2, a, b);
    }
  }
#endif
}

// Runs the calls of `multiply` in `products` to their end.
template <class Result, class Products> void complete(Result& d, Products products) {
  if constexpr (WGMMA) pin(d), wgmma_begin();
  products();
  if constexpr (WGMMA) wgmma_commit(), wgmma_wait<0>(), pin(d);
}

// What threads have written to shared memory must pass this before the products read it.
inline void publish() {
  if constexpr (WGMMA) fence_async_proxy();
}
