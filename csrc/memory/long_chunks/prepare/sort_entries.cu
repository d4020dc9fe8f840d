// A stable counting sort of each chunk's entries by slot, which also cuts them into tasks.
//
// A block owns `range` slots of one chunk, with a counter for each in shared memory. Its warps take
// turns at the counters, which keeps the sort stable. Scattered writes to L2 are slow, so the
// block's first `staged_capacity` entries are put in order in shared memory. Bound by the turns.
//
// Macros: those of chunk.cuh; THREADS.
#include "memory/long_chunks/chunk.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int PER_TURN = 16;  // entries for each lane

// Where the entries of a block's slots lie among the chunk's sorted ones.
struct Extent {
  int begin, end;
};

struct CountingSort {
  const int* slots;  // of the chunk's entries
  int entry_count;
  int lowest;  // the block's first slot
  int slot_count;
  int range;
  int* counters;  // `range` of them, and 32 spare
  int* staged;
  int staged_capacity;

  // Other blocks' slots count on the spare counters, which is quicker than a branch.
  int counter_of(int slot) const {
    return unsigned(slot - lowest) < slot_count ? slot - lowest : range + lane_id();
  }

  // Counts each slot's entries. Returns how many of this thread's entries have a lower slot.
  int histogram() const {
    constexpr int BATCH = PER_TURN / 2;  // a chunk's entries are a multiple of THREADS * BATCH
    for (int i = threadIdx.x; i < range; i += THREADS) {
      counters[i] = 0;
    }
    __syncthreads();
    int lower = 0;
    for (int first = threadIdx.x; first < entry_count; first += THREADS * BATCH) {
      int slot[BATCH];
      UNROLL
      for (int j = 0; j < BATCH; j++) {
        slot[j] = __ldg(slots + first + j * THREADS);
      }
      UNROLL
      for (int j = 0; j < BATCH; j++) {
        lower += unsigned(slot[j]) < lowest;
        atomicAdd(counters + counter_of(slot[j]), 1);
      }
    }
    __syncthreads();
    return lower;
  }

  // Turns the counts into each slot's first position.
  Extent exclusive_scan(int lower) const {
    __shared__ int total_of_warp[WARPS];
    __shared__ int lower_of_warp[WARPS];
    const int lane = lane_id();
    const int warp = threadIdx.x / 32;
    const int share = range / WARPS;
    int total = 0;
    for (int i = warp * share + lane; i < (warp + 1) * share; i += 32) {
      counters[i] = inclusive_scan(counters[i], total) - counters[i];
    }
    lower = __reduce_add_sync(ALL_LANES, lower);
    if (lane == 0) {
      total_of_warp[warp] = total;
      lower_of_warp[warp] = lower;
    }
    __syncthreads();
    const int begin = __reduce_add_sync(ALL_LANES, lane < WARPS ? lower_of_warp[lane] : 0);
    const int offset = begin + __reduce_add_sync(ALL_LANES, lane < warp ? total_of_warp[lane] : 0);
    for (int i = warp * share + lane; i < (warp + 1) * share; i += 32) {
      counters[i] += offset;
    }
    return {begin, begin + __reduce_add_sync(ALL_LANES, lane < WARPS ? total_of_warp[lane] : 0)};
  }

  // Places the entries in their own order. The 32 of one atomic are of one token and one kind.
  void scatter(SortedEntry* sorted, int* positions, Extent extent) const {
    const int warp = threadIdx.x / 32;
    // A scattered write to a sector that L2 lacks would first read it from GPU memory.
    for (int i = extent.begin + staged_capacity + threadIdx.x; i < extent.end; i += THREADS) {
      sorted[i] = {};
    }
    __syncthreads();
    for (int first = 0; first < entry_count; first += THREADS * PER_TURN) {
      const int entry = first + warp * PER_TURN * 32 + lane_id();
      int counter[PER_TURN];
      int position[PER_TURN];
      UNROLL
      for (int j = 0; j < PER_TURN; j++) {
        counter[j] = entry < entry_count ? __ldg(slots + entry + j * 32) : -1;
      }
      UNROLL
      for (int j = 0; j < PER_TURN; j++) {
        counter[j] = counter_of(counter[j]);
      }
      for (int turn = 0; turn < WARPS; turn++) {
        if (turn == warp) {
          UNROLL
          for (int j = 0; j < PER_TURN; j++) {
            position[j] = atomicAdd(counters + counter[j], 1);
            __syncwarp();
          }
        }
        __syncthreads();
      }
      UNROLL
      for (int j = 0; j < PER_TURN; j++) {
        if (counter[j] >= slot_count) {
          continue;
        }
        positions[entry + j * 32] = position[j];
        if (position[j] - extent.begin < staged_capacity) {
          staged[position[j] - extent.begin] = entry + j * 32;
        } else {
          sorted[position[j]] = {entry + j * 32, counter[j] + lowest};
        }
      }
    }
    __syncthreads();
    UNROLL_BY(8)
    for (int i = threadIdx.x; i < min(extent.end - extent.begin, staged_capacity); i += THREADS) {
      sorted[extent.begin + i] = {staged[i], __ldg(slots + staged[i])};
    }
  }

  // Task i starts at the first boundary between slots from entry i * TASK_ENTRIES on. By now each
  // counter holds its slot's end.
  void cut_tasks(int* task_starts, const ChunkShape& shape, Extent extent) const {
    for (int i = threadIdx.x; i < slot_count; i += THREADS) {
      const int slot_begin = i ? counters[i - 1] : extent.begin;
      for (int task = slot_begin / TASK_ENTRIES + 1; task * TASK_ENTRIES <= counters[i]; task++) {
        task_starts[task] = counters[i];
      }
    }
    if (lowest == 0 && threadIdx.x == 0) {
      task_starts[0] = 0;
    }
    if (lowest + slot_count == shape.S) {
      for (int task = extent.end / TASK_ENTRIES + 1 + threadIdx.x; task <= shape.tasks();
           task += THREADS) {
        task_starts[task] = extent.end;
      }
    }
  }
};

// `range` is a multiple of THREADS. `positions` gets where each used entry went.
KERNEL(THREADS, 2)
sort_entries(ChunkShape shape, int range, int staged_capacity, const int* slots,
             SortedEntry* sorted, int* positions, int* task_starts) {
  const int ranges = ceil_div(shape.S, range);
  const i64 chunk = blockIdx.x / ranges;
  const i64 offset = chunk * shape.entries();
  const int lowest = blockIdx.x % ranges * range;
  int* counters = (int*)dynamic_shared;
  const CountingSort sort = {
      slots + offset, shape.entries(),       lowest,         min(range, shape.S - lowest), range,
      counters,       counters + range + 32, staged_capacity};

  const Extent extent = sort.exclusive_scan(sort.histogram());
  sort.scatter(sorted + offset, positions + offset, extent);
  sort.cut_tasks(task_starts + chunk * (shape.tasks() + 1), shape, extent);
}
