// What the producer and the consumers of one block share, in the attention main loop.
//
// A consumer warpgroup has 64 rows of the query tile, and all of their columns. With MLA, whose 512
// columns are too many for one, two consumers have the same rows and half the columns each.
//
// Where the keys come from is left open. Before this file, paged_block.cuh or block-sparse
// attention declares a Work item, the ProducerStorage, the PRODUCER_ARRIVALS that fill a stage, the
// WORK_READING_PRODUCER_WARPS, and whether a consumer KEEPS_TOTALS beside its sums. This folder
// reads these fields of the kernel's Config: Query, Cache, CONSUMERS, TILE_KEYS, K_BLOCKS,
// V_BLOCKS, MLA, SOFTCAP, MAX_STRETCH_BITS and SHARED_BUDGET.
#pragma once
#include "common/e4m3.cuh"
#include "common/online_softmax.cuh"
#include "common/pipeline.cuh"

constexpr bool FP8_CACHE = is_same<Config::Cache, e4m3>;
constexpr int ROW_GROUPS = Config::MLA ? 1 : Config::CONSUMERS;
constexpr int OWN_V_BLOCKS =
    Config::MLA ? ceil_div(Config::V_BLOCKS, Config::CONSUMERS) : Config::V_BLOCKS;
constexpr int MAX_STAGES = 3;
constexpr int WORK_STAGES = 3;

// The blocks of Q that a consumer keeps in registers, as far as its accumulators leave room. The
// products then read less shared memory. With all of Q there, the next item's can start to load.
constexpr int q_register_blocks() {
  if (Config::MLA || Config::K_BLOCKS > 4) {
    return 2;
  }
  const bool has_room = Config::K_BLOCKS <= 2 && Config::V_BLOCKS <= 2 && !KEEPS_TOTALS;
  return !has_room ? 0 : FP8_CACHE ? 1 : Config::K_BLOCKS;  // whose producer needs more registers
}
constexpr int Q_REGISTER_BLOCKS = q_register_blocks();

// Of V in shared memory, and of the probabilities. An e4m3 is exact in float16, which keeps three
// more bits of a probability than bfloat16 does.
using Value = Conditional<FP8_CACHE && !Config::MLA, f16, Config::Query>;

// A lane holds parts of two rows, in the layout of common/ptx_mma.cuh. Scores are in powers of two.
using RowSoftmax = OnlineSoftmax<Exponential::BASE_2>[2];

// A lane's part of P, as the A operand of each step of 16 keys.
struct alignas(16) Fragment {
  unsigned words[4];
};
using Probabilities = Fragment[Config::TILE_KEYS / 16];

// With MLA, the first consumer passes each tile's softmax to the second, thread to thread.
struct Handover {
  Fragment probabilities[Config::TILE_KEYS / 16][128];
  RowSoftmax softmax[128];

  template <class Pipe>
  void give(Pipe& pipe, const Probabilities& p, const RowSoftmax& own) {
    const int thread = threadIdx.x % 128;
    pipe.producer_acquire();
    UNROLL
    for (int k = 0; k < Config::TILE_KEYS / 16; k++) {
      probabilities[k][thread] = p[k];
    }
    softmax[thread][0] = own[0];
    softmax[thread][1] = own[1];
    pipe.full().arrive();
    pipe.advance();
  }

  // `factors` correct what was weighted under the old maxima.
  template <class Pipe>
  void take(Pipe& pipe, Probabilities& p, RowSoftmax& own, float (&factors)[2]) const {
    const int thread = threadIdx.x % 128;
    pipe.consumer_wait();
    UNROLL
    for (int k = 0; k < Config::TILE_KEYS / 16; k++) {
      p[k] = probabilities[k][thread];
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      factors[half] = own[half].rescale_to(softmax[thread][half].maximum);
      own[half].sum = softmax[thread][half].sum;
    }
    pipe.consumer_release();
  }
};

using KeyTile = SwizzledTile<Config::TILE_KEYS>;

template <int STAGE_COUNT>
struct Storage {
  SwizzledTile<64> q[ROW_GROUPS][Config::K_BLOCKS];
  KeyTile k[STAGE_COUNT][Config::K_BLOCKS];
  Conditional<Config::MLA, Handover, KeyTile[STAGE_COUNT][Config::V_BLOCKS]> values_or_handover;
  ProducerStorage producer;
  Work work[WORK_STAGES];
  Pipeline<WORK_STAGES> work_pipeline;
  Pipeline<1> q_pipeline;
  Pipeline<STAGE_COUNT> k_pipeline;
  Pipeline<Config::MLA ? 1 : STAGE_COUNT> v_pipeline;

  KeyTile* values(int stage) { return (KeyTile*)&values_or_handover + stage * Config::V_BLOCKS; }
  Handover& handover() { return *(Handover*)&values_or_handover; }
};

constexpr int STAGES = stages_that_fit<Storage, Config::SHARED_BUDGET, MAX_STAGES>();
static_assert(STAGES >= 2, "attention/tiles.py chose too large a tile");
using SharedStorage = Storage<STAGES>;

// Where one warpgroup is in each pipeline. With MLA, `v` carries the Handover.
struct Pipes {
  PipelineState<WORK_STAGES> work;
  PipelineState<1> q;
  PipelineState<STAGES> k;
  PipelineState<Config::MLA ? 1 : STAGES> v;

  explicit Pipes(SharedStorage& shared)
      : work{shared.work_pipeline},
        q{shared.q_pipeline},
        k{shared.k_pipeline},
        v{shared.v_pipeline} {}
};

inline void init_barriers(SharedStorage& shared) {
  constexpr int WARPS = 4;  // of a warpgroup
  shared.work_pipeline.init(1, WARPS * Config::CONSUMERS + WORK_READING_PRODUCER_WARPS);
  shared.q_pipeline.init(PRODUCER_ARRIVALS, WARPS * ROW_GROUPS);
  shared.k_pipeline.init(PRODUCER_ARRIVALS, WARPS * Config::CONSUMERS);
  shared.v_pipeline.init(PRODUCER_ARRIVALS, Config::MLA ? WARPS : WARPS * Config::CONSUMERS);
}

// With MLA and an odd number of blocks, the two consumers both find the middle one.
inline int first_value_block(int consumer) {
  return Config::MLA && consumer ? Config::V_BLOCKS - OWN_V_BLOCKS : 0;
}

// Row `half` of this lane's two, among its consumer's 64.
inline int lane_row(int half) {
  return int(threadIdx.x % 128) / 32 * 16 + lane_id() / 4 + half * 8;
}

// The half to which register i of an accumulator belongs.
constexpr int half_of(int i) { return i / 2 % 2; }

// What a consumer's thread has summed for a work item.
struct Accumulators {
  float out[OWN_V_BLOCKS * 32] = {};
  RowSoftmax softmax;

  // Branches only as a whole warp, since wgmma follows.
  void rescale(const float (&factors)[2]) {
    if (ballot(factors[0] != 1.f || factors[1] != 1.f)) {
      UNROLL
      for (int i = 0; i < OWN_V_BLOCKS * 32; i++) {
        out[i] *= factors[half_of(i)];
      }
    }
  }
};
