// Stands in for csrc/ptx_bulk.cuh. Every copy lands at once.
#pragma once
#include <ptx_async.cuh>

// As `_tensor_map` in __init__.py packs it: columns, rows, batch, with the strides in bytes.
struct TensorMap { const unsigned char* data; long long sizes[3], strides[3], height; };
#define TENSOR_MAP TensorMap
struct Corner { int column, row, batch; };

template <class T> T* in_block(T* own, int rank) {
  return (T*)(emulator::shared_memory[rank] + ((const unsigned char*)own - aligned_shared));
}
inline void expect_bytes(Barrier& barrier, int bytes) { barrier.bytes += bytes, barrier.arrive(); }

template <bool BOTH = false> void load_tile(void* to, const TensorMap& map, Corner at, Barrier& barrier, bool) {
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
inline void prefetch_tile(const TensorMap&, Corner) {}
inline void prefetch_map(const TensorMap&) {}

template <bool ADD> void store_bulk(void* to, const void* from, int bytes) {
  for (int i = 0; i < bytes / 4; i += 4) {
    float x[4];
    emulator::move(x, (const float*)from + i, (const float*)from + i, 16);
    if (ADD) for (int c = 0; c < 4; c++) x[c] += ((float*)to)[i + c];
    emulator::move((float*)to + i, x, to, 16);
  }
}
inline void wait_until_own_stores_have_read() {}
inline bool is_elected() { return __syncwarp(), threadIdx.x % 32 == 0; }

inline void sync_cluster() { emulator::exchange(emulator::cluster, 0, 0); }
inline void arrive_in_block(Barrier& own, int rank) { in_block(&own, rank)->arrive(); }
inline void load_from_block(float (&x)[4], const float* own, int rank) { emulator::move(x, in_block(own, rank), own, 16); }
inline void release_to_cluster() {}
inline void acquire_from_cluster() {}
