// The gradients that are dot products of rows. Each slab of the backward finds its own share of
// them, and sum_slabs.cu adds the shares.
#pragma once
#include "memory/short_chunks/chunk.cuh"

// Each is [slabs, H, B, T, n].
struct SlabSums {
  float* d_weights;  // n = ENTRIES: of k, and then of q
  float* d_decays;   // n = DECAYS
  float* d_betas;    // n = 1

  static constexpr int DECAYS = DECAY_PER_WRITE ? WRITES : 1;
};
