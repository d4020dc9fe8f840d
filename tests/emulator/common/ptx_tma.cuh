// Stands in for csrc/common/ptx_tma.cuh. Every copy lands at once.
#pragma once
#include "common/ptx_async.cuh"

// As `_encode_map` in __init__.py packs it: columns, rows, batch, with the strides in bytes.
struct TensorMap { const unsigned char* data; long long sizes[3], strides[3], height, padding[8]; };
#define TENSOR_MAP TensorMap
template <int N> struct TensorMaps { TensorMap of[N]; };
#define TENSOR_MAPS TensorMaps
struct TmaCoordinates { int column, row, batch; };

template <class T> T* in_block(T* own, int rank) {
  return (T*)(emulator::shared_memory[rank] + ((const unsigned char*)own - aligned_shared));
}
inline void arrive_expect_bytes(Mbarrier& barrier, int bytes) { barrier.bytes += bytes, barrier.arrive(); }

template <bool BOTH = false> void tma_load(void* to, const TensorMap& map, TmaCoordinates at, Mbarrier& barrier, bool) {
  for (int rank = BOTH ? 0 : emulator::rank; rank <= (BOTH ? 1 : emulator::rank); rank++) {
    for (int i = 0; i < map.height * 128; i++) {
      const long long row = at.row + i / 128, column = at.column + i % 128 / map.strides[0];
      const bool inside = column < map.sizes[0] && row < map.sizes[1] && at.batch < map.sizes[2];
      const long long from = at.batch * map.strides[2] + row * map.strides[1] + at.column * map.strides[0] + i % 128;
      in_block((unsigned char*)to, rank)[i ^ i / 128 % 8 * 16] = inside ? map.data[from] : 0;
    }
    in_block(&barrier, rank)->bytes -= map.height * 128, in_block(&barrier, rank)->settle();
  }
}
inline void tma_prefetch(const TensorMap&, TmaCoordinates) {}
inline void prefetch_tensor_map(const TensorMap&) {}

template <bool ADD> void tma_store(void* to, const void* from, int bytes) {
  for (int i = 0; i < bytes / 4; i += 4) {
    float x[4];
    emulator::move(x, (const float*)from + i, (const float*)from + i, 16);
    if (ADD) for (int c = 0; c < 4; c++) x[c] += ((float*)to)[i + c];
    emulator::move((float*)to + i, x, to, 16);
  }
}
inline void tma_store_wait() {}
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }

inline void cluster_sync() { emulator::exchange(emulator::cluster, 0, 0); }
inline void cluster_arrive(Mbarrier& own, int rank) { in_block(&own, rank)->arrive(); }
inline void cluster_load(float (&x)[4], const float* own, int rank) { emulator::move(x, in_block(own, rank), own, 16); }
inline void cluster_release_fence() {}
inline void cluster_acquire_fence() {}
