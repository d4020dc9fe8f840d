// The first of three steps before a prefill: lists the slots that it writes for the first time.
// A block owns some of one token's writes. Bound by looking them up in L2.
#include "common/numeric.cuh"

struct Config {
  using WriteSlot = PLANNED;                  // of `k_idx`
  static constexpr int THREADS = PLANNED;     // of a block
  static constexpr int PER_THREAD = PLANNED;  // writes
};

#include "memory/compact/allocator.cuh"

constexpr int THREADS = Config::THREADS;
constexpr int PER_THREAD = Config::PER_THREAD;

// In `sequences`, drafts are padding. `claims` gets indices into all the maps, `claim_count` their
// number, and `wanted [P]` that of each row. The last two start at 0.
KERNEL(THREADS)
claim_slots(Allocator pool, const Sequence* sequences, Strided<const Config::WriteSlot, 4> k_idx,
            int T, int W, i64* claims, i64* claim_count, i64* wanted) {
  const unsigned writes = pool.H * W;
  const unsigned parts = ceil_div(writes, THREADS * PER_THREAD);
  const unsigned token = blockIdx.x / parts;
  const unsigned first = blockIdx.x % parts * THREADS * PER_THREAD + threadIdx.x;
  i64 slots[PER_THREAD];
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    const unsigned write = min(first + i * THREADS, writes - 1);
    slots[i] = k_idx(token / T, token % T, write / W, write % W);
  }
  const int row = sequences[token].bank;
  if (row < 0 || !pool.can_serve(row)) {
    return;
  }

  int* entries[PER_THREAD];
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    const unsigned write = first + i * THREADS;
    const bool is_live = write < writes && in_range(slots[i], pool.S);
    int* entry = pool.map_of(row, write / W) + slots[i];
    entries[i] = is_live && *entry == UNWRITTEN ? entry : nullptr;
  }
  int count = 0;
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    if (entries[i] && atomicCAS(entries[i], UNWRITTEN, CLAIMED) != UNWRITTEN) {
      entries[i] = nullptr;
    }
    count += entries[i] != nullptr;
  }
  if (!__syncthreads_or(count)) {
    return;
  }

  int total;
  i64* out = reserve_for_block<THREADS, i64*>(count, total, [&](int all) {
    atomicAdd((u64*)wanted + row, u64(all));
    return claims + atomicAdd((u64*)claim_count, u64(all));
  });
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    if (entries[i]) {
      *out++ = entries[i] - pool.places;
    }
  }
}
