// Copies rows of a compact pool, after decide_forks.cu and the release of the rows that it lists.
// A block owns the same few slots of every pair, and reads all their maps before it writes one.
// Bound by GPU memory, on the maps and the written slots.
#include "common/numeric.cuh"

struct Config {
  using Bank = PLANNED;                     // of the heap
  static constexpr int VEC = PLANNED;       // values that move at once
  static constexpr int CAPACITY = PLANNED;  // the most slots of a block, over all pairs
};

#include "memory/compact/fork.cuh"
#include "memory/compact/moves.cuh"

constexpr int THREADS = 256;
constexpr int PER_THREAD = Config::CAPACITY / THREADS;

KERNEL(THREADS)
fork_rows(Allocator pool, Config::Bank* heap, int D, const Fork* forks, int pairs,
          int slots_per_block) {
  __shared__ Move<Config::Bank, Config::Bank> moves[Config::CAPACITY];
  __shared__ const int* new_places;
  int* entries[PER_THREAD] = {};  // of the targets' maps
  int places[PER_THREAD];
  bool copies[PER_THREAD] = {};
  int count = 0;
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    const int job = i * THREADS + threadIdx.x;
    const int pair = job / slots_per_block;
    const i64 slot = i64(blockIdx.x) * slots_per_block + job % slots_per_block;
    if (pair >= pairs || slot >= pool.slots_per_row() || forks[pair].target < 0) {
      continue;
    }
    const Fork fork = forks[pair];
    entries[i] = pool.map_of(fork.target) + slot;
    places[i] = pool.map_of(fork.source)[slot];
    count += copies[i] = places[i] >= 0 && !fork.inherits;
    if (slot == 0) {
      pool.used[fork.target] = fork.used;
      pool.status[fork.target] = fork.status == NO_ROOM ? READY : fork.status;
    }
  }

  int total;
  int number = reserve_for_block<THREADS, int>(count, total, [&](int all) {
    new_places = pool.take(all);
    return 0;
  });
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    if (copies[i]) {
      const int place = new_places[number];
      moves[number++] = {heap + i64(places[i]) * D, heap + i64(place) * D};
      places[i] = place;
    }
    if (entries[i]) {
      *entries[i] = places[i];
    }
  }
  __syncthreads();
  copy_listed_rows<THREADS, Config::VEC>(moves, total, D);
}
