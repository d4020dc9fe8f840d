// How the weights reach the warps of few_rows.cu. A step is 64 values of K, and a round is a step
// for each warp. A stage holds one step of the block's rows.
//
// TMA marks what it loads to leave L2 first, so that a decode step's weights do not push out what
// its short kernels need. That costs a lone layer whose weights could have stayed there. Other
// cards than Hopper use cp.async.
#pragma once
#include "common/pipeline.cuh"
#include "common/ptx_tma.cuh"
#include "common/tensor.cuh"

constexpr int WARPS = 8;
constexpr int BLOCK_ROWS = 16;
constexpr int STEP = 64;
constexpr int PIECE = 8;

struct alignas(16) Piece : Vec<Config::Value, PIECE> {};

// A lane's share of a stage: two rows, eight apart, and two pieces of each.
struct Fragment {
  Piece upper[2], lower[2];
};

using Stages = SwizzledTile<BLOCK_ROWS>[Config::STAGES];

inline int warp_id() { return threadIdx.x / 32 % WARPS; }
inline int step_start(int round) { return (round * WARPS + warp_id()) * STEP; }

// A lane gives mma.sync 16 neighbouring values of K, which only reorders the sum.
inline int piece_in_step(int half) { return (lane_id() % 4 * 2 + half) * PIECE; }

// This block's rows of its layer.
struct BlockRows {
  const TensorMap* map;
  const Config::Value* weight;  // the layer's
  const Config::Value* bias;    // from `first` on
  int first;
  int count;  // none, in the padding between two layers

  BlockRows(const TensorMaps<Config::LAYERS>& maps,
            const Several<const Config::Value, Config::LAYERS>& weights,
            const Several<const Config::Value, Config::LAYERS>& biases) {
    constexpr auto widths = Config::WIDTHS;
    constexpr auto first_columns = Config::FIRST_COLUMNS;
    UNROLL
    for (int layer = 0; layer < Config::LAYERS; layer++) {
      const int row = int(blockIdx.x) * BLOCK_ROWS - first_columns.of[layer];
      if (layer == 0 || row >= 0) {
        map = &maps.of[layer];
        weight = weights.data[layer];
        bias = biases.data[layer] ? biases.data[layer] + row : nullptr;
        first = row;
        count = min(widths.of[layer] - row, BLOCK_ROWS);
      }
    }
  }
};

// Each warp is its own producer, STAGES rounds ahead of its products.
struct WeightPipeline {
  Stages& stages;
  Mbarrier (&full)[Config::STAGES];
  const BlockRows& rows;

  void load(int round) const {
    if (step_start(round) >= Config::DEPTH) {
      return;
    }
    SwizzledTile<BLOCK_ROWS>& to = stages[round % Config::STAGES];
    Mbarrier& barrier = full[round % Config::STAGES];
    if constexpr (Config::TMA) {
      if (elect_one()) {
        arrive_expect_bytes(barrier, sizeof(to));
        tma_load(&to, *rows.map, {step_start(round), rows.first, 0}, barrier, /*evict_first=*/true);
      }
    } else {
      const int k = step_start(round) + lane_id() % 8 * PIECE;
      UNROLL
      for (int i = 0; i < BLOCK_ROWS / 4; i++) {
        const int row = i * 4 + lane_id() / 8;
        cp_async<16>(to.at(row, lane_id() % 8 * 16),
                     rows.weight + i64(rows.first + row) * Config::DEPTH + k,
                     k < Config::DEPTH && row < rows.count);
      }
      barrier.arrive_after_cp_async();
    }
  }

  // With `paced`, one stage at a time. All at once, they would queue in front of the previous
  // kernel's few loads, on each of which that waits.
  void fill(bool paced) const {
    NO_UNROLL
    for (int round = 0; round < Config::STAGES && step_start(round) < Config::DEPTH; round++) {
      if (paced && round > 0) {
        full[round - 1].wait(0);
      }
      load(round);
    }
  }

  void start_and_wait_for_previous_kernel() const {
    if (lane_id() < Config::STAGES) {
      full[lane_id()].init(Config::TMA ? 1 : 32);
    }
    if constexpr (Config::TMA) {
      fence_async_proxy();
    }
    __syncwarp();
    if constexpr (Config::CONSTANT_WEIGHTS) {
      fill(/*paced=*/true);
      pdl_wait();
      return;
    }
    // The previous kernel may yet write the weights. L2 stays coherent, so they can go that far.
    if constexpr (Config::TMA) {
      if (elect_one()) {
        tma_prefetch(*rows.map, {step_start(0), rows.first, 0});
      }
    }
    pdl_wait();
    fill(/*paced=*/false);
  }

  Fragment wait_and_read(int round) const {
    full[round % Config::STAGES].wait(round / Config::STAGES % 2);
    const auto piece = [&](int top, int half) {
      const int byte = piece_in_step(half) * sizeof(Config::Value);
      return *(const Piece*)stages[round % Config::STAGES].at(top + lane_id() / 4, byte);
    };
    return {{piece(0, 0), piece(0, 1)}, {piece(8, 0), piece(8, 1)}};
  }

  // Once the whole warp has read this round's stage.
  void refill(int round) const {
    __syncwarp();
    load(round + Config::STAGES);
  }
};
