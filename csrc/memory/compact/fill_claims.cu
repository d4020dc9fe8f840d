// The last of three steps before a prefill: each admitted claim gets a place, which starts as a
// copy of the initial bank's slot. The others are withdrawn.
// A block takes `batch` claims at a time. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Bank = PLANNED;                // of the heap
  using Initial = PLANNED;             // of the initial bank
  static constexpr int VEC = PLANNED;  // values that move at once
};

#include "memory/compact/allocator.cuh"
#include "memory/compact/moves.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS)
fill_claims(Allocator pool, Config::Bank* heap, Strided<const Config::Initial, 2> initial, int D,
            const i64* claims, const i64* claim_count, const i64* wanted, int batch) {
  __shared__ Move<Config::Initial, Config::Bank> moves[THREADS];
  const i64 count = *claim_count;
  for (i64 first = i64(blockIdx.x) * batch; first < count; first += i64(gridDim.x) * batch) {
    const bool is_live = threadIdx.x < batch && first + threadIdx.x < count;
    const i64 claim = is_live ? claims[first + threadIdx.x] : 0;
    const bool is_admitted = is_live && wanted[claim / pool.slots_per_row()] >= 0;
    int total;
    const int* place = reserve_for_block<THREADS, const int*>(
        is_admitted, total, [&](int all) { return pool.take(all); });
    moves[threadIdx.x] = {};
    if (is_admitted) {
      const int slot = claim % pool.slots_per_row();
      moves[threadIdx.x] = {initial.at(slot / pool.S, slot % pool.S), heap + i64(*place) * D};
    }
    if (is_live) {
      pool.places[claim] = is_admitted ? *place : UNWRITTEN;
    }
    __syncthreads();
    copy_listed_rows<THREADS, Config::VEC>(moves, batch, D);
  }
}
