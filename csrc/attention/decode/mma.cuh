// Attention's two products, transposed so that the keys lie on the tensor cores' side of 64, and a
// few query rows pad only to 8:
//   S^T[64 keys x N] = K Q^T        O^T[64 columns x N] += V^T P^T
// K, V, Q and P all lie in shared memory. Hopper's wgmma reads them there. The portable mma.sync
// takes them through registers, where an e4m3 cache is upcast. Both leave the same layout.
#pragma once
#include "common/e4m3.cuh"
#include "common/pipeline.cuh"

constexpr bool FP8_CACHE = is_same<Config::Cache, e4m3>;

// An e4m3 is exact in float16, which keeps three more bits of a probability than bfloat16 does.
using Probability = Conditional<FP8_CACHE, f16, Config::Query>;

// The column of V that row g + 8 * half of a warp's result belongs to, among the warp's 16.
inline int value_column(int g, int half) { return FP8_CACHE ? 2 * g + half : g + 8 * half; }

// mma.sync's A operand: this warp's 16 keys of K, or its 16 columns of V, at `k`.
template <class T, bool IS_PV>
void load_cache_fragment(unsigned (&a)[4], SwizzledTile<64>* cache, int block, int k) {
  const int lane = lane_id();
  const int first = threadIdx.x / 32 % 4 * 16;
  const int start = block * 64 * int(sizeof(Config::Cache)) % 128;
  SwizzledTile<64>& tile = cache[block * int(sizeof(Config::Cache)) / 2];
  unsigned bytes[2];
  if constexpr (!FP8_CACHE && IS_PV) {
    ldmatrix<4, true>(a, tile.at(k + lane % 8 + lane / 16 * 8, first * 2 + lane / 8 % 2 * 16));
  } else if constexpr (!FP8_CACHE) {
    ldmatrix<4, false>(a, tile.at(first + lane % 16, k * 2 + lane / 16 * 16));
  } else if constexpr (IS_PV) {
    // A word has two neighbouring columns of two keys.
    ldmatrix<2, true>(bytes, tile.at(k + lane % 16, start + first));
    UNROLL
    for (int i = 0; i < 4; i++) {
      a[i] = upcast_e4m3_pair<T>(__byte_perm(bytes[i / 2], 0, 0x3120) >> i % 2 * 16);
    }
  } else {
    // A word has four neighbouring columns of one key.
    ldmatrix<2, false>(bytes, tile.at(first + lane % 16, start + k));
    UNROLL
    for (int i = 0; i < 4; i++) {
      a[i] = upcast_e4m3_pair<T>(bytes[i % 2] >> i / 2 * 16);
    }
  }
}

// mma.sync's B operand: rows `n` to `n + 7` of Q or P, at `k`.
template <bool IS_PV, int N>
void load_row_fragment(unsigned (&b)[2], SwizzledTile<N>& rows, int n, int k) {
  const int lane = lane_id();
  if constexpr (FP8_CACHE && !IS_PV) {
    // Four neighbouring columns, to match those of K.
    const u64 four = *(const u64*)rows.at(n + lane / 4, k * 2 + lane % 4 * 8);
    b[0] = four;
    b[1] = four >> 32;
  } else {
    ldmatrix<2, false>(b, rows.at(n + lane % 8, k * 2 + lane / 8 % 2 * 16));
  }
}

// Adds to `d` the product of the cache tile's columns from 64 * block on with `rows`, which hold T.
template <class T, bool IS_PV, int N>
void multiply(float (&d)[N / 2], SwizzledTile<64>* cache, int block, SwizzledTile<N>* rows) {
  if constexpr (Config::WGMMA) {
    // 16 values of k, in a descriptor's units: 32 bytes along a row, or 16 rows.
    constexpr int ALONG_ROW = 2;
    constexpr int DOWN_ROWS = 128;
    const unsigned a = wgmma_descriptor(cache) + block * SwizzledTile<64>::DESCRIPTOR_STRIDE;
    const unsigned b =
        wgmma_descriptor(rows) + (IS_PV ? 0 : block * SwizzledTile<N>::DESCRIPTOR_STRIDE);
    UNROLL
    for (int k = 0; k < 4; k++) {
      wgmma<T, IS_PV>(d, a + k * (IS_PV ? DOWN_ROWS : ALONG_ROW), b + k * ALONG_ROW);
    }
  } else {
    UNROLL
    for (int k = 0; k < 64; k += 16) {
      unsigned a[4];
      load_cache_fragment<T, IS_PV>(a, cache, block, k);
      UNROLL
      for (int n = 0; n < N; n += 8) {
        unsigned b[2];
        load_row_fragment<IS_PV>(b, rows[IS_PV ? 0 : block], n, k);
        mma_sync<T>(d + n / 2, a, b);
      }
    }
  }
}

// Calls of `multiply` into the accumulators `d` stand between these two.
template <class Accumulators>
void begin_products(Accumulators& d) {
  if constexpr (Config::WGMMA) {
    fence_operand(d);
    wgmma_fence();
  }
}

template <class Accumulators>
void finish_products(Accumulators& d) {
  if constexpr (Config::WGMMA) {
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(d);
  }
}

// What threads have written to shared memory must pass this before the products read it.
inline void fence_for_products() {
  if constexpr (Config::WGMMA) {
    fence_async_proxy();
  }
}
