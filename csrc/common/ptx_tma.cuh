// Inline PTX for Hopper's tensor memory accelerator (TMA), and for clusters of blocks.
#pragma once
#include "common/ptx_async.cuh"

// A CUtensorMap, made by runtime/tma.py. Its tiles are zeros where they pass the tensor's edges.
struct alignas(128) TensorMap {
  unsigned long long opaque[16];
};
#define TENSOR_MAP const __grid_constant__ TensorMap

template <int N>
struct TensorMaps {
  TensorMap of[N];
};
#define TENSOR_MAPS const __grid_constant__ TensorMaps

struct TmaCoordinates {
  int column, row, batch;
};

constexpr long long L2_EVICT_NORMAL = 0x1000000000000000;
constexpr long long L2_EVICT_FIRST = 0x12f0000000000000;

// Arrives, and keeps the phase open until TMA has delivered this many bytes.
inline void arrive_expect_bytes(Mbarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// clang-format off
#define TMA_LOAD(multicast, mask)                                                           \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" \
               multicast ".L2::cache_hint [%0], [%1, {%2,%3,%4}], [%5]" mask ", %7;"        \
               :: "r"(shared_address(to)), "l"(&map), "r"(at.column), "r"(at.row),          \
                  "r"(at.batch), "r"(shared_address(&barrier)), "h"(short(0b11)),           \
                  "l"(evict_first ? L2_EVICT_FIRST : L2_EVICT_NORMAL)                       \
               : "memory")
// clang-format on

// A multicast tile lands, and is counted, at the same places in blocks 0 and 1 of the cluster.
template <bool TO_BOTH = false>
void tma_load(void* to, const TensorMap& map, TmaCoordinates at, Mbarrier& barrier,
              bool evict_first) {
  if constexpr (TO_BOTH) {
    TMA_LOAD(".multicast::cluster", ", %6");
  } else {
    TMA_LOAD("", "");
  }
}

inline void tma_prefetch(const TensorMap& map, TmaCoordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1,%2,%3}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.batch));
}

inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Starts to copy, or to add as floats, a multiple of 16 bytes from shared to global memory.
template <bool ADD>
void tma_store(void* to, const void* from, int bytes) {
  if constexpr (ADD) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(shared_address(from)), "r"(bytes)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(from)), "r"(bytes)
                 : "memory");
  }
}

// Returns once this thread's stores have read their shared memory.
inline void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// True in one lane of a warp, in a way that lets the compiler keep TMA's operands uniform.
inline bool elect_one() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Also makes the mbarriers that any block has initialised usable by the others.
inline void cluster_sync() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;"
      "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
}

// Distributed shared memory: the place in block `rank` that `local` has in this block.
inline unsigned cluster_address(const void* local, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(local)), "r"(rank));
  return address;
}

inline void cluster_arrive(Mbarrier& local, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(&local, rank))
               : "memory");
}

inline void cluster_load(float (&x)[4], const float* local, int rank) {
  asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "r"(cluster_address(local, rank)));
}

// These stand either side of a barrier that hands shared memory to other blocks.
inline void cluster_release_fence() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

inline void cluster_acquire_fence() {
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}
