// Lists query tiles with the longest first, by a counting sort. Tiles are placed a band at a time,
// by that many lanes: an octet.
#pragma once
#include "attention/prefill/work.cuh"
#include "common/warp.cuh"

inline int lane_in_octet() { return threadIdx.x % BAND_TILES; }

// One lane of an octet adds `count` to `total`. All get what it was before.
inline int reserve(int& total, int count) {
  const int before = count && lane_in_octet() == 0 ? atomicAdd(&total, count) : 0;
  return shfl(before, lane_id() - lane_in_octet());
}

// It lies in shared memory, and starts as zeros. Whole warps call each method. All bands are first
// counted, and after a barrier they are placed. A `length` is in tiles of the other side.
struct LongestFirst {
  static constexpr int CLASSES = 64;
  int tiles_of_class[CLASSES];
  int placed_of_class[CLASSES];

  // Four classes to each doubling, read off a float's leading bits.
  static int class_of(unsigned length) {
    return min(int(__float_as_uint(float(length + 1)) - __float_as_uint(1.f) >> 21), CLASSES - 1);
  }

  int tiles_above(int own_class) const {
    int tiles = 0;
    UNROLL
    for (int first = 0; first < CLASSES; first += BAND_TILES) {
      const int other = first + lane_in_octet();
      tiles += other > own_class ? tiles_of_class[other] : 0;
    }
    UNROLL
    for (int step = 1; step < BAND_TILES; step *= 2) {
      tiles += shfl_xor(tiles, step);
    }
    return tiles;
  }

  void count(unsigned length, int tiles) { reserve(tiles_of_class[class_of(length)], tiles); }

  // Where the band's first tile goes.
  int place(unsigned length, int tiles) {
    return tiles_above(class_of(length)) + reserve(placed_of_class[class_of(length)], tiles);
  }

  int total() const { return tiles_above(-1); }
};
