// Inline PTX for Hopper's copy engine (TMA) and for clusters of blocks.
#pragma once
#include <ptx_async.cuh>

// Made by `tensor_map` in runtime/cuda.py. Its tiles are zeros where they pass the tensor's edges.
struct alignas(64) TensorMap { unsigned long long opaque[16]; };
#define TENSOR_MAP const __grid_constant__ TensorMap
struct Corner { int column, row, batch; };

// Arrives, and keeps the phase open until tiles of this many bytes have landed.
inline void expect_bytes(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// With BOTH, the tile lands and is counted at the same places in blocks 0 and 1 of the cluster.
// One that is read `once` is the first to leave L2.
#define LOAD_TILE(kind, more)                                                                               \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" kind           \
               ".L2::cache_hint [%0], [%1, {%2,%3,%4}], [%5]" more ", %7;" ::"r"(shared_address(to)), "l"(&map), "r"(at.column), \
               "r"(at.row), "r"(at.batch), "r"(shared_address(&barrier)), "h"(short(3)), "l"(once ? 0x12f0000000000000 : 0x1000000000000000) : "memory")
template <bool BOTH = false> void load_tile(void* to, const TensorMap& map, Corner at, Barrier& barrier, bool once) {
  if constexpr (BOTH) LOAD_TILE(".multicast::cluster", ", %6");
  else LOAD_TILE("", "");
}
inline void prefetch_tile(const TensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1,%2,%3}];" ::"l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch));
}
inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Copies, or adds as floats, a multiple of 16 bytes from shared to global memory, left running.
#define STORE_BULK(instruction) asm volatile(instruction " [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory")
template <bool ADD> void store_bulk(void* to, const void* from, int bytes) {
  if constexpr (ADD) STORE_BULK("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32");
  else STORE_BULK("cp.async.bulk.global.shared::cta.bulk_group");
}
inline void wait_until_own_stores_have_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// One lane of a warp, in a way that lets the compiler keep its operands uniform.
inline bool is_elected() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Also makes the barriers that any block has initialised usable by the others.
inline void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
inline unsigned address_in_block(const void* own, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}
inline void arrive_in_block(Barrier& own, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(&own, rank)) : "memory");
}
inline void load_from_block(float (&x)[4], const float* own, int rank) {
  asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "r"(address_in_block(own, rank)));
}
// These stand either side of a barrier that hands shared memory to other blocks.
inline void release_to_cluster() { asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory"); }
inline void acquire_from_cluster() { asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory"); }
