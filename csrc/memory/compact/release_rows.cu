// Empties some rows of a compact pool, and frees their places.
// A block owns a stretch of one row's map. Bound by reading the maps.
#include "common/numeric.cuh"

struct Config {
  using Row = PLANNED;                        // of `rows`
  static constexpr int THREADS = PLANNED;     // of a block
  static constexpr int PER_THREAD = PLANNED;  // slots
};

#include "memory/compact/allocator.cuh"

constexpr int THREADS = Config::THREADS;
constexpr int PER_THREAD = Config::PER_THREAD;

// A row may be named twice, so a place is freed by whoever takes it out of the map.
KERNEL(THREADS)
release_rows(Allocator pool, Strided<const Config::Row, 1> rows, int status) {
  const unsigned stretches = ceil_div(pool.slots_per_row(), THREADS * PER_THREAD);
  const int row = bank_of_row(rows(blockIdx.x / stretches), pool.P, -1);
  const i64 first = i64(blockIdx.x % stretches) * THREADS * PER_THREAD + threadIdx.x;
  if (row < 0) {
    return;
  }
  if (first == 0) {
    pool.status[row] = status;
  }
  int* map = pool.map_of(row);
  int places[PER_THREAD];
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    places[i] = first + i * THREADS < pool.slots_per_row() ? map[first + i * THREADS] : UNWRITTEN;
  }
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    if (places[i] >= 0) {
      places[i] = atomicExch(map + first + i * THREADS, UNWRITTEN);
    }
  }
  int count = 0;
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    count += places[i] >= 0;
  }
  int total;
  int* out = reserve_for_block<THREADS, int*>(count, total, [&](int all) {
    atomicAdd(pool.used + row, -all);
    return pool.free_places + atomicAdd(pool.free_count, all);
  });
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    if (places[i] >= 0) {
      *out++ = places[i];
    }
  }
}
