// Tiles of 64 queries or keys that come by TMA. Each is half of a strip, which one block owns.
#pragma once
#include "common/pipeline.cuh"
#include "common/ptx_tma.cuh"

constexpr int HALF = 64;

// A tensor map has one batch dimension, along which z and the head take these steps.
struct BatchSteps {
  int z, head;

  int batch(int at_z, int at_head) const { return at_z * z + at_head * head; }
};

// Loads 64 lines into those of `tiles` from `first_row` on.
template <int BLOCKS, int HEIGHT>
void load_half(SwizzledTile<HEIGHT>* tiles, int first_row, const TensorMap& map, int line,
               int batch, Mbarrier& full, bool evict_first = false) {
  UNROLL
  for (int block = 0; block < BLOCKS; block++) {
    tma_load(tiles[block].at(first_row, 0), map, {block * 64, line, batch}, full, evict_first);
  }
}

// 64 streamed lines.
struct alignas(8) Half {
  static constexpr unsigned BAD = 4;
  int line;
  unsigned seen_by;  // a bit for each half of the strip, or BAD if a layout's index is damaged
};

// A producer warp hands an item to its consumers.
template <class Pipe, class Work>
void publish(Pipe& pipe, Work* stages, const Work& work) {
  pipe.producer_acquire();
  if (elect_one()) {
    stages[pipe.stage] = work;
    pipe.full().arrive();
  }
  pipe.advance();
}
