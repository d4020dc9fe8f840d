// A stable counting sort of each chunk's entries by slot, which also cuts them into tasks.
// A block owns `range` slots of one chunk, with a counter for each in shared memory. Its warps take
// turns at the counters, which keeps the sort stable. Scattered writes to L2 are slow, so the block's
// first `room` entries are put in order in shared memory. Bound by the turns.
// Macros: those of plan.cuh.
#include "memory/plan.cuh"

constexpr int THREADS = 512, TURN = 16;  // a warp places TURN * 32 entries in its turn

// `range` is a multiple of THREADS. `positions` gets where each used entry went.
KERNEL(THREADS, 2)
sort(Shape shape, int range, int room, const int* slots, Sorted* sorted, int* positions, int* cuts) {
  __shared__ int warp_totals[THREADS / 32], warp_lower[THREADS / 32];
  int *cursors = (int*)dynamic_shared, *staged = cursors + range + 32;
  const int lane = lane_index(), warp = threadIdx.x / 32, ranges = (shape.S - 1) / range + 1;
  const i64 chunk = blockIdx.x / ranges;
  const int lowest = blockIdx.x % ranges * range, count = min(range, shape.S - lowest);
  slots += chunk * shape.entries(), sorted += chunk * shape.entries(), positions += chunk * shape.entries();
  cuts += chunk * (shape.tasks() + 1);
  // Other blocks' slots count on 32 spare counters, which is quicker than a branch.
  const auto counter_of = [=](int slot) { return unsigned(slot - lowest) < count ? slot - lowest : range + lane; };

  // Count the entries of each slot here, and all those of lower slots. A chunk's entries are a
  // multiple of THREADS * TURN / 2.
  for (int i = threadIdx.x; i < range; i += THREADS) cursors[i] = 0;
  __syncthreads();
  int lower = 0;
  for (int base = threadIdx.x; base < shape.entries(); base += THREADS * TURN / 2) {
    int slot[TURN / 2];
    UNROLL for (int j = 0; j < TURN / 2; j++) slot[j] = __ldg(slots + base + j * THREADS);
    UNROLL for (int j = 0; j < TURN / 2; j++) {
      lower += unsigned(slot[j]) < lowest;
      atomicAdd(cursors + counter_of(slot[j]), 1);
    }
  }
  __syncthreads();

  // Turn the counts into starting positions.
  const int share = range / (THREADS / 32);
  int total = 0;
  for (int i = warp * share + lane; i < (warp + 1) * share; i += 32)
    cursors[i] = running_sum(cursors[i], false, total) - cursors[i];
  lower = __reduce_add_sync(ALL_LANES, lower);
  if (lane == 0) warp_totals[warp] = total, warp_lower[warp] = lower;
  __syncthreads();
  const int start = __reduce_add_sync(ALL_LANES, lane < THREADS / 32 ? warp_lower[lane] : 0);
  const int offset = start + __reduce_add_sync(ALL_LANES, lane < warp ? warp_totals[lane] : 0);
  for (int i = warp * share + lane; i < (warp + 1) * share; i += 32) cursors[i] += offset;
  // A scattered write to a sector that L2 lacks would first read it from GPU memory.
  const int end = start + __reduce_add_sync(ALL_LANES, lane < THREADS / 32 ? warp_totals[lane] : 0);
  for (int i = start + room + threadIdx.x; i < end; i += THREADS) sorted[i] = {};
  __syncthreads();

  // Place the entries in their own order. The 32 of one step are of one token and one kind.
  for (int base = 0; base < shape.entries(); base += THREADS * TURN) {
    const int entry = base + warp * TURN * 32 + lane;
    int counter[TURN], position[TURN];
    UNROLL for (int j = 0; j < TURN; j++) counter[j] = entry < shape.entries() ? __ldg(slots + entry + j * 32) : -1;
    UNROLL for (int j = 0; j < TURN; j++) counter[j] = counter_of(counter[j]);
    for (int turn = 0; turn < THREADS / 32; turn++) {
      if (turn == warp) {
        UNROLL for (int j = 0; j < TURN; j++) {
          position[j] = atomicAdd(cursors + counter[j], 1);
          __syncwarp();
        }
      }
      __syncthreads();
    }
    UNROLL for (int j = 0; j < TURN; j++) {
      if (counter[j] >= count) continue;
      positions[entry + j * 32] = position[j];
      if (position[j] - start < room) staged[position[j] - start] = entry + j * 32;
      else sorted[position[j]] = {entry + j * 32, counter[j] + lowest};
    }
  }
  __syncthreads();
  _Pragma("unroll 8") for (int i = threadIdx.x; i < min(end - start, room); i += THREADS)
    sorted[start + i] = {staged[i], __ldg(slots + staged[i])};

  // Task i starts at the first boundary between slots from entry i * TASK on.
  for (int i = threadIdx.x; i < count; i += THREADS)
    for (int cut = (i ? cursors[i - 1] : start) / TASK + 1; cut * TASK <= cursors[i]; cut++) cuts[cut] = cursors[i];
  if (lowest == 0 && threadIdx.x == 0) cuts[0] = 0;
  if (lowest + count == shape.S)
    for (int cut = end / TASK + 1 + threadIdx.x; cut <= shape.tasks(); cut += THREADS) cuts[cut] = end;
}
