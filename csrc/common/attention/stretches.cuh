// Sums a long item's stretches of keys (accumulation.cuh) in global memory, for want of registers.
// Each thread has its own words there, so no barrier is needed.
#pragma once
#include "common/attention/accumulation.cuh"
#include "common/attention/block.cuh"

struct Stretches {
  static constexpr int TILES = MAX_STRETCH / (Config::TILE_KEYS > 64 ? 128 : 64);
  static constexpr int SUMS = OWN_V_BLOCKS * 32;
  static constexpr int THREADS = 128 * Config::CONSUMERS;

  float* of_blocks;  // [blocks, SUMS + 2, THREADS]: sums, and the maxima under which they stand

  float& word(int i) const {
    return (of_blocks + blockIdx.x * (SUMS + 2) * THREADS + threadIdx.x)[i * THREADS];
  }

  void add_earlier(Accumulators& acc) const {
    const float factors[2] = {acc.softmax[0].weight(word(SUMS)),
                              acc.softmax[1].weight(word(SUMS + 1))};
    UNROLL
    for (int i = 0; i < SUMS; i++) {
      acc.out[i] += factors[half_of(i)] * word(i);
    }
  }

  void before_tile(Accumulators& acc, unsigned tile) const {
    if (tile % TILES || !tile) {
      return;
    }
    if (tile > TILES) {
      add_earlier(acc);
    }
    UNROLL
    for (int i = 0; i < SUMS; i++) {
      word(i) = acc.out[i];
      acc.out[i] = 0.f;
    }
    word(SUMS) = acc.softmax[0].maximum;
    word(SUMS + 1) = acc.softmax[1].maximum;
  }

  void finish(Accumulators& acc, int tiles) const {
    if (tiles > TILES) {
      add_earlier(acc);
    }
  }
};
