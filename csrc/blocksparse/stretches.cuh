// Sums a long product in stretches (common/attention/accumulation.cuh). The finished stretches wait
// in global memory. Each thread has its own words there, so no barrier is needed.
#pragma once
#include "blocksparse/mma.cuh"
#include "common/attention/accumulation.cuh"

struct Stretches {
  static constexpr int K_BLOCKS = MAX_STRETCH / BLOCK_K;
  static constexpr int SUMS = sizeof(Accumulators) / sizeof(float);
  static constexpr int THREADS = 128 * CONSUMERS;

  float* of_blocks;  // [blocks, SUMS, THREADS]

  template <class Visit>
  void for_each_sum(Accumulators& acc, Visit visit) const {
    constexpr int PART = MMA_N / 2, SLAB = STRIP / 2;
    float* words = of_blocks + blockIdx.x * SUMS * THREADS + threadIdx.x;
    UNROLL
    for (int i = 0; i < SUMS; i++) {
      visit(acc[i / SLAB][i % SLAB / PART][i % PART], words[i * THREADS]);
    }
  }

  void after_k_block(Accumulators& acc, int done, int k_blocks) const {
    if (done % K_BLOCKS || done == k_blocks) {
      return;
    }
    if constexpr (Config::WGMMA) {
      wgmma_wait<0>();
      fence_operand(acc);
    }
    for_each_sum(acc, [&](float& sum, float& earlier) {
      earlier = done > K_BLOCKS ? earlier + sum : sum;
      sum = 0.f;
    });
    if constexpr (Config::WGMMA) {
      fence_operand(acc);
    }
  }

  void finish(Accumulators& acc, int k_blocks) const {
    if (k_blocks > K_BLOCKS) {
      for_each_sum(acc, [](float& sum, float& earlier) { sum += earlier; });
    }
  }
};
