// Lists the items (items.cuh) of one pass, in the order in which blocks should take them.
//
// They go head by head, so that those that run together share the streamed side in L2. But an item
// that would then outlast the rest is moved forward, by its length. A strip with more than
// `longest` entries is cut into shares, which go first of all. Only the cuts can change a result.
// One block does it all. Bound by latency.
#include "blocksparse/attention/items.cuh"
#include "common/ptx.cuh"
#include "common/warp.cuh"

constexpr int THREADS = 1024;

// The order is a counting sort by when an item should start, in this many steps of the whole time.
constexpr int STEPS = THREADS;

// What an item costs besides its entries, in entries.
constexpr int ITEM_COST = 1;

// The layout's tasks may be parts of strips. This joins them again.
inline void find_ranges(EntryRange* ranges, const Pass& sizes, const Task* tasks, int task_count) {
  for (int i = threadIdx.x; i < sizes.layout_heads * sizes.strips; i += THREADS) {
    ranges[i] = {sizes.entries, 0};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < task_count; i += THREADS) {
    const Task task = tasks[i];
    const bool is_bad = task.begin < 0 || task.end < task.begin || task.end > sizes.entries;
    if (in_range(task.head, sizes.layout_heads) && in_range(task.strip, sizes.strips)) {
      EntryRange& range = ranges[task.head * sizes.strips + task.strip];
      atomicMin(&range.begin, is_bad ? -1 : task.begin);
      atomicMax(&range.end, is_bad ? 0 : task.end);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < sizes.layout_heads * sizes.strips; i += THREADS) {
    const EntryRange range = ranges[i];
    if (range.begin < 0 || range.end < range.begin) {
      ranges[i] = {-1, -1};
    }
  }
  __syncthreads();
}

struct Strips {
  const Pass& sizes;
  const EntryRange* ranges;
  int longest;
  float entries_per_worker;

  int count() const { return sizes.Z * sizes.heads * sizes.strips; }

  // Last strip first: under a causal mask the rows shorten in that order.
  Item item(unsigned i) const {
    const unsigned head = i / sizes.strips;
    const int strip = sizes.strips - 1 - i % sizes.strips;
    return {int(head / sizes.heads), int(head % sizes.heads), strip, -1, 0, 1};
  }

  int length(const Item& item) const {
    int sum = 0;
    for (int streamed = 0; streamed < sizes.streamed_heads; streamed++) {
      const EntryRange range =
          ranges[sizes.layout_head(item.head, streamed) * sizes.strips + item.strip];
      sum += range.end - range.begin;
    }
    return sum;
  }

  // An item starts in its turn, or early enough that as much again could follow it.
  int step(unsigned i, int length) const {
    const float latest = 1.f - 2.f * (length + ITEM_COST) / entries_per_worker;
    return length > longest ? 0 : int(fmaxf(fminf(float(i) / count(), latest), 0.f) * (STEPS - 1));
  }
};

// The shares come first in `items`, each at its slot, and a strip's are neighbours.
KERNEL(THREADS)
schedule_items(Pass sizes, const Task* tasks, int task_count, int longest, int slots, int workers,
               float entries_per_worker, EntryRange* ranges, Item* items, ItemQueue* queue) {
  __shared__ int next_of_step[STEPS];
  __shared__ int used_slots;
  next_of_step[threadIdx.x] = 0;
  used_slots = 0;
  pdl_launch_dependents();
  pdl_wait();
  find_ranges(ranges, sizes, tasks, task_count);
  const Strips strips = {sizes, ranges, longest, entries_per_worker};

  // Only a damaged index can want more slots than there are. Its long strips then stay whole.
  for (int i = threadIdx.x; i < strips.count() && slots; i += THREADS) {
    const int length = strips.length(strips.item(i));
    if (length > longest) {
      atomicAdd(&used_slots, min(ceil_div(length, longest), slots + 1));
    }
  }
  __syncthreads();
  const int shares = unsigned(used_slots) <= slots ? used_slots : 0;
  for (int i = threadIdx.x; i < strips.count(); i += THREADS) {
    const int length = strips.length(strips.item(i));
    if (length <= longest || !shares) {
      atomicAdd(next_of_step + strips.step(i, length), 1);
    }
  }
  __syncthreads();

  const int own = next_of_step[threadIdx.x];
  used_slots = 0;
  int before = shares;
  const int end = block_inclusive_scan<THREADS>(own, before);
  next_of_step[threadIdx.x] = end - own;
  if (threadIdx.x == THREADS - 1) {
    *queue = {end, unsigned(workers), shares};
  }
  __syncthreads();

  for (int i = threadIdx.x; i < strips.count(); i += THREADS) {
    Item item = strips.item(i);
    const int length = strips.length(item);
    if (length <= longest || !shares) {
      items[atomicAdd(next_of_step + strips.step(i, length), 1)] = item;
      continue;
    }
    item.parts = ceil_div(length, longest);
    item.slot = atomicAdd(&used_slots, item.parts);
    for (; item.part < item.parts; item.part++, item.slot++) {
      items[item.slot] = item;
    }
  }
}
