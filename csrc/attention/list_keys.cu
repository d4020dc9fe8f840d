// Turns each query's chosen slots into a page table for pages of one key, without the negative
// ones. A block takes one query, and keeps the order of its slots. Bound by latency, or by GPU
// memory.
#include "common/numeric.cuh"

struct Config {
  using Slot = PLANNED;  // of `slots`
};

#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int THREADS = 256;
constexpr int PER_THREAD = 8;

// As `KeyPlaces` in attention/topk.py.
struct KeyPlaces {
  int pages, page_size, page_step, offset_step;

  // A slot past the cache becomes a page that does not exist.
  int of(i64 slot) const {
    if (slot >= i64(pages) * page_size) {
      return -1;
    }
    const int page = slot >> 32 ? slot / page_size : unsigned(slot) / page_size;
    return page * page_step + int(slot - i64(page) * page_size) * offset_step;
  }
};

KERNEL(THREADS)
list_keys(Strided<int, 2> table, int* lengths, Strided<const Config::Slot, 2> slots, int width,
          KeyPlaces places) {
  __shared__ int live_of_warp[PER_THREAD][THREADS / 32];
  pdl_launch_dependents();
  pdl_wait();
  int length = 0;
  for (int first = 0; first < width; first += THREADS * PER_THREAD) {
    Config::Slot own[PER_THREAD];
    UNROLL
    for (int i = 0; i < PER_THREAD; i++) {
      const int column = first + i * THREADS + threadIdx.x;
      own[i] = column < width ? slots(blockIdx.x, column) : -1;
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i < PER_THREAD; i++) {
      live_of_warp[i][threadIdx.x / 32] = __popc(ballot(own[i] >= 0));
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i < PER_THREAD; i++) {
      int place = length + __popc(ballot(own[i] >= 0) & lanes_below());
      UNROLL
      for (int warp = 0; warp < THREADS / 32; warp++) {
        place += warp < threadIdx.x / 32 ? live_of_warp[i][warp] : 0;
        length += live_of_warp[i][warp];
      }
      if (own[i] >= 0) {
        table(blockIdx.x, place) = places.of(own[i]);
      }
    }
  }
  if (threadIdx.x == 0) {
    lengths[blockIdx.x] = length;
  }
}
