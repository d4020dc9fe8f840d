// The shared memory of matmul.cu, with as many pipeline stages as fit.
#pragma once
#include "blocksparse/epilogue.cuh"

template <int STAGE_COUNT>
struct StagedStorage {
  Stage stages[STAGE_COUNT];
  EpilogueStorage epilogue[CONSUMERS];
  Pipeline<STAGE_COUNT> pipeline;
  TileInfo infos[STAGE_COUNT];
  int next_tile[2];  // from the producer's first thread to its others, in turn
};

constexpr int MAX_STAGES = 8;
constexpr int STAGES = stages_that_fit<StagedStorage, Config::SHARED_BUDGET, MAX_STAGES>();
using SharedStorage = StagedStorage<STAGES>;
