// A compact pool's record of who holds each place of its heap. No kernel both takes and frees.
#pragma once
#include "common/sequence.cuh"
#include "memory/compact/places.cuh"

// As RowStatus in memory/pools/layout.py. From NOT_COPIED on, the row serves no request.
enum Status { READY, NO_ROOM, NOT_COPIED, NOT_RESTORED, BAD_PREFIX };

struct Allocator {
  int* places;       // [P, H, S]: each row's map
  int* free_places;  // [capacity]: a stack
  int* free_count;   // its height
  int* used;         // [P]
  int* status;       // [P]
  int P, H, S;

  i64 slots_per_row() const { return i64(H) * S; }
  int* map_of(int row, int h = 0) const { return places + (i64(row) * H + h) * S; }
  bool can_serve(int row) const { return status[row] < NOT_COPIED; }

  // Returns `count` places, where it is known that they are free.
  const int* take(int count) const { return free_places + (atomicAdd(free_count, -count) - count); }

  // The same, or null if too few are free. `seen` is a height that the stack has had in this
  // launch, and all its callers together want at most `most`.
  const int* try_to_take(int count, int seen, i64 most) const {
    if (seen >= most) {
      return take(count);
    }
    while (seen >= count) {
      const int height = atomicCAS(free_count, seen, seen - count);
      if (height == seen) {
        return free_places + (seen - count);
      }
      seen = height;
    }
    return nullptr;
  }
};

// Every thread of a block has `count` items. This numbers them all from 0, calls `reserve(total)`
// on one thread unless the total is 0, and returns the result plus the thread's first number.
template <int THREADS, class T, class Reserve>
T reserve_for_block(int count, int& total, Reserve reserve) {
  __shared__ T first;
  __syncthreads();
  total = 0;
  const int before = block_inclusive_scan<THREADS>(count, total) - count;
  if (threadIdx.x == 0 && total) {
    first = reserve(total);
  }
  __syncthreads();
  return total ? first + before : T{};
}
