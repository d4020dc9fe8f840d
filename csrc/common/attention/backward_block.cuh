// What the producer and the consumers of one block share, in attention's backward.
//
// The backward takes two passes, so that each sum has one owner and no float is added atomically.
// A pass owns the queries or the keys, a strip at a time, and streams the other side past them.
// Each side has two operands: Q and dO, or K and V.
//
// A strip has a half for each of two consumers. With heads over 128, that much does not fit. A
// strip is then one half, whose dK and dV have a consumer each.
//
// Before this file, the kernel declares a Work item, the PassStorage that it needs besides, and how
// many HELPER_WARPS read the items. This file and gradients.cuh read these fields of its Config:
// Value, K_BLOCKS, V_BLOCKS, OWNS_KEYS, SOFTCAP and SHARED_BUDGET.
#pragma once
#include "common/attention/halves.cuh"
#include "common/tensor.cuh"

constexpr bool WIDE = Config::K_BLOCKS > 2 || Config::V_BLOCKS > 2;
constexpr int OWN_HALVES = WIDE ? 1 : 2;
constexpr int CONSUMERS = WIDE && !Config::OWNS_KEYS ? 1 : 2;

// With one gradient to sum, there are registers for the own operands, whose place is then free.
// But at a head size of 64, ptxas 13.0 gives those registers to dS as well.
constexpr bool OWN_IN_REGISTERS =
    !Config::OWNS_KEYS && Config::K_BLOCKS == 2 && Config::V_BLOCKS == 2;
constexpr int OWN_STAGES = OWN_IN_REGISTERS || WIDE || sizeof(PassStorage) > 1 ? 1 : 2;
constexpr int WORK_STAGES = 3;
constexpr int MAX_STAGES = 6;

using Tile = SwizzledTile<HALF>;

// One half of a side. Operand 0 is Q or K, and operand 1 is dO or V.
struct Operands {
  Tile tiles[Config::K_BLOCKS + Config::V_BLOCKS];

  Tile* operator[](int which) { return tiles + which * Config::K_BLOCKS; }
};
constexpr int blocks_of(int which) { return which ? Config::V_BLOCKS : Config::K_BLOCKS; }

template <int STAGE_COUNT>
struct Storage {
  Operands own[OWN_STAGES][OWN_HALVES];
  Operands streamed[STAGE_COUNT];
  PassStorage pass;
  alignas(16) float statistics[STAGE_COUNT][2][HALF];  // of streamed queries: row_statistics.cu
  Half halves[STAGE_COUNT];
  Work work[WORK_STAGES];
  Pipeline<WORK_STAGES> work_pipeline;
  Pipeline<OWN_STAGES> own_pipeline;
  Pipeline<STAGE_COUNT> streamed_pipeline;
};

constexpr int STAGES = stages_that_fit<Storage, Config::SHARED_BUDGET, MAX_STAGES>();
using SharedStorage = Storage<STAGES>;
EXPORT_SHARED_SIZE(SharedStorage);

struct Pipes {
  PipelineState<WORK_STAGES> work;
  PipelineState<OWN_STAGES> own;
  PipelineState<STAGES> streamed;

  explicit Pipes(SharedStorage& shared)
      : work{shared.work_pipeline}, own{shared.own_pipeline}, streamed{shared.streamed_pipeline} {}
};

inline void init_barriers(SharedStorage& shared) {
  shared.work_pipeline.init(1, 4 * CONSUMERS + HELPER_WARPS);
  shared.own_pipeline.init(1, 4 * CONSUMERS);
  shared.streamed_pipeline.init(Config::OWNS_KEYS ? 1 + 32 : 1, 4 * CONSUMERS);
}

// Three warpgroups start with 168 registers a thread, and the producer gives up most of its own.
template <bool IS_PRODUCER>
void move_registers() {
  constexpr int PRODUCER_REGISTERS = 40;
  if constexpr (CONSUMERS > 1 && IS_PRODUCER) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
  } else if constexpr (CONSUMERS > 1) {
    setmaxnreg_inc<(3 * 168 - PRODUCER_REGISTERS) / 2>();
  }
}

// Where one side's operands lie.
struct Side {
  const TensorMap &first, &second;
  BatchSteps first_steps, second_steps;

  void load(Operands& to, int z, int head, int line, Mbarrier& full, bool evict_first) const {
    load_half<blocks_of(0)>(to[0], 0, first, line, first_steps.batch(z, head), full, evict_first);
    load_half<blocks_of(1)>(to[1], 0, second, line, second_steps.batch(z, head), full, evict_first);
  }
};

// How the producer's one warp fills the pipelines.
struct Loader {
  SharedStorage& shared;
  Pipes& pipes;
  const Side& queries;
  const Side& keys;
  const Strided<const float, 3>& statistics;

  void load_own(int z, int head, int first_line) {
    const Side& own = Config::OWNS_KEYS ? keys : queries;
    pipes.own.producer_acquire();
    if (elect_one()) {
      arrive_expect_bytes(pipes.own.full(), OWN_HALVES * sizeof(Operands));
      for (int i = 0; i < OWN_HALVES; i++) {
        own.load(shared.own[pipes.own.stage][i], z, head, first_line + i * HALF, pipes.own.full(),
                 /*evict_first=*/true);
      }
    }
    pipes.own.advance();
  }

  // The statistics of queries from `end` on are zeros.
  void load_streamed(int z, int head, Half half, int end) {
    const Side& streamed = Config::OWNS_KEYS ? queries : keys;
    auto& pipe = pipes.streamed;
    pipe.producer_acquire();
    if (elect_one()) {
      shared.halves[pipe.stage] = half;
      arrive_expect_bytes(pipe.full(), sizeof(Operands));
      streamed.load(shared.streamed[pipe.stage], z, head, half.line, pipe.full(), false);
    }
    if constexpr (Config::OWNS_KEYS) {
      UNROLL
      for (int i = 0; i < 4; i++) {
        const int row = i / 2 * 32 + lane_id();
        cp_async<4>(&shared.statistics[pipe.stage][i % 2][row],
                    statistics.at(z, head, half.line + row) + i % 2, half.line + row < end);
      }
      pipe.full().arrive_after_cp_async();
    }
    pipe.advance();
  }
};
