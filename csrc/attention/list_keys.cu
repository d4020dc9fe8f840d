// Turns each query's chosen slots into a page table for pages of one key, without the negative
// ones. A block takes one query, and keeps the order of its slots. Bound by latency, or by GPU
// memory.
#include "common/numeric.cuh"

struct Config {
  using Slot = PLANNED;  // of `slots`
};

#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int THREADS = 512;
constexpr int PER_THREAD = 4;

// As `KeyPlaces` in attention/topk.py.
struct KeyPlaces {
  int pages, page_size, page_step, offset_step;

  // A slot past the cache becomes a page that does not exist.
  int of(i64 slot) const {
    if (slot >= i64(pages) * page_size) {
      return -1;
    }
    if (page_step == i64(page_size) * offset_step) {
      return int(slot) * offset_step;
    }
    const int page = slot >> 32 ? slot / page_size : unsigned(slot) / page_size;
    return page * page_step + int(slot - i64(page) * page_size) * offset_step;
  }
};

KERNEL(THREADS)
list_keys(Strided<int, 2> table, int* lengths, Strided<const Config::Slot, 2> slots, int width,
          KeyPlaces places) {
  pdl_launch_dependents();
  if (threadIdx.x * PER_THREAD < width) {
    prefetch_to_l2(slots.at(blockIdx.x, threadIdx.x * PER_THREAD));
  }
  pdl_wait();
  int length = 0;
  for (int first = 0; first < width; first += THREADS * PER_THREAD) {
    Config::Slot own[PER_THREAD];
    int live = 0;
    UNROLL
    for (int i = 0; i < PER_THREAD; i++) {
      const int column = first + threadIdx.x * PER_THREAD + i;
      own[i] = column < width ? slots(blockIdx.x, column) : -1;
      live += own[i] >= 0;
    }
    int place = block_inclusive_scan<THREADS>(live, length) - live;
    UNROLL
    for (int i = 0; i < PER_THREAD; i++) {
      if (own[i] >= 0) {
        table(blockIdx.x, place++) = places.of(own[i]);
      }
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    lengths[blockIdx.x] = length;
  }
}
