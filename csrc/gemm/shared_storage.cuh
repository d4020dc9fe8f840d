// The shared memory of gemm.cu, with as many pipeline stages as fit.
#pragma once
#include "gemm/epilogue.cuh"

// A thread has registers for the accumulators and for one wgmma's product beside them, so the
// widest tile takes its columns in two waves.
constexpr int MAX_WGMMA_N = 192;
constexpr int WAVES = OWN_COLUMNS <= MAX_WGMMA_N ? 1 : 2;
constexpr int WGMMA_N = OWN_COLUMNS / WAVES;

// Neighbouring columns that share a scale in every tile.
constexpr int COLUMNS_PER_SCALE =
    Config::SWAP_AB || Config::MODE == WGRAD ? 1 : const_min(WGMMA_N & -WGMMA_N, 128);

// Scales of single columns are permuted, so that a lane reads four of its own at once.
constexpr bool PERMUTED_SCALES = COLUMNS_PER_SCALE == 1 && WGMMA_N > 8;

// With CONSTANT_WEIGHTS, the first stages get their weights while the previous kernel runs.
template <int STAGE_COUNT>
struct Preload {
  Mbarrier landed[STAGE_COUNT];  // completes once: at the end of the preload, if that left it out
  Mbarrier previous_kernel_ended;

  void init() {
    for (Mbarrier& barrier : landed) {
      barrier.init(1);
    }
    previous_kernel_ended.init(1);
  }
};

template <int STAGE_COUNT>
struct StagedStorage {
  SwizzledTile<ROWS> rows[STAGE_COUNT];
  SwizzledTile<COLUMNS> columns[STAGE_COUNT];
  Epilogue epilogue;
  Tile tiles[STAGE_COUNT];  // each comes with its first k-block
  Pipeline<STAGE_COUNT> pipeline;
  Preload<Config::CONSTANT_WEIGHTS ? STAGE_COUNT : 1> preload;
  alignas(16) float row_scales[STAGE_COUNT][ROWS];
  alignas(16) float column_scales[STAGE_COUNT][COLUMNS / COLUMNS_PER_SCALE];
};

constexpr int MAX_STAGES = 12;
constexpr int STAGES = stages_that_fit<StagedStorage, Config::SHARED_BUDGET, MAX_STAGES>();
static_assert(STAGES >= 3, "gemm/tiles.py chose a tile that is too large");
using SharedStorage = StagedStorage<STAGES>;
