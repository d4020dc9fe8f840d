// The two producer warps of gemm.cu. Both follow the schedule: one loads the operands by TMA, and
// the other their scales by cp.async, which takes any strides.
#pragma once
#include "gemm/shared_storage.cuh"

// One operand's part in a tile. A line is one of its rows: a token or a weight.
struct Operand {
  const TensorMap& map;
  const Strided<const float, 3>& scales;
  int batch;
  int first_line;
  int end_line;
  int log2_lines_per_scale;
  bool evict_first;
  int gap;  // with GATED, the lines between the two halves of a tile

  int line_at(int line) const {
    return first_line + line + (Config::GATED && line >= COLUMNS / 2 ? gap : 0);
  }

  TmaCoordinates at(int k_block, int line = 0) const {
    return {k_block * BLOCK_K, line_at(line), batch};
  }
};

// The weights that one TMA load takes.
constexpr int LOADED_COLUMNS = Config::GATED ? COLUMNS / 2 : COLUMNS / Config::MULTICAST;

// For each block: together, about what keeps an H100's memory busy.
constexpr int PRELOAD_BYTES_IN_FLIGHT = 32 * 1024;

// A warp's copies of the scales of COUNT lines, `spacing` apart, one k-block after another.
template <int COUNT>
struct ScaleLoader {
  const float* from[ceil_div(COUNT, 32)];
  i64 stride;

  ScaleLoader(const Operand& operand, int k_block, int spacing, bool permuted)
      : stride(operand.scales.strides[2]) {
    const int lane = lane_id();
    const int source =
        permuted ? lane / 16 * 16 + lane / 2 % 2 * 8 + lane / 4 % 4 * 2 + lane % 2 : lane;
    UNROLL
    for (int i = 0; i < COUNT; i += 32) {
      const int line = min(operand.line_at((i + source) * spacing), operand.end_line - 1);
      from[i / 32] =
          operand.scales.at(operand.batch, line >> operand.log2_lines_per_scale, k_block);
    }
  }

  void load_next(float* to) {
    UNROLL
    for (int i = 0; i < COUNT; i += 32) {
      if (i + lane_id() < COUNT) {
        cp_async<4>(to + i + lane_id(), from[i / 32], true);
      }
      from[i / 32] += stride;
    }
  }
};

struct Producer {
  SharedStorage& shared;
  PipelineState<STAGES>& pipe;
  const TensorMap& a;
  const TensorMap& b;
  const Strided<const float, 3>& a_scale;
  const Strided<const float, 3>& b_scale;
  int N;
  bool evict_weights_first;
  bool loads_scales;
  int preloaded;  // k-blocks of the present tile, whose weights have been asked for

  // Fills the first stages with constant weights, for as long as the previous kernel runs. All at
  // once, they would queue in front of that kernel's few loads, on each of which it waits.
  void preload_weights(const Scheduler& scheduler) {
    constexpr int STAGES_IN_FLIGHT = PRELOAD_BYTES_IN_FLIGHT / sizeof(shared.rows[0]);
    scheduler.for_each_tile([&](const Tile& tile) {
      if (lane_id() < tile.k_blocks) {
        prefetch_to_l2(b_scale.at(0, tile.weight / BLOCK_K, tile.first_k_block + lane_id()));
      }
      NO_UNROLL
      for (int i = 0; i < min(tile.k_blocks, STAGES); i++) {
        if (i >= STAGES_IN_FLIGHT) {
          if (ballot(shared.preload.previous_kernel_ended.test_wait(0))) {
            break;
          }
          shared.preload.landed[i - STAGES_IN_FLIGHT].wait(0);
        }
        if (elect_one()) {
          arrive_expect_bytes(shared.preload.landed[i], sizeof(shared.rows[i]));
          tma_load(&shared.rows[i], b, {(tile.first_k_block + i) * BLOCK_K, tile.weight, 0},
                   shared.preload.landed[i], evict_weights_first);
        }
        preloaded++;
      }
      return false;
    });
    if (lane_id() >= preloaded && lane_id() < STAGES) {
      shared.preload.landed[lane_id()].arrive();
    }
  }

  // Before pdl_wait(), the previous kernel may yet write the weights. L2 stays coherent, so they
  // can go that far.
  void prefetch_weights(const Scheduler& scheduler, int k_blocks) const {
    scheduler.for_each_tile([&](const Tile& tile) {
      const int weight = tile.weight + int(blockIdx.x % Config::MULTICAST) * Config::BLOCK_N / 2;
      for (int i = 0; i < tile.k_blocks && k_blocks; i++, k_blocks--) {
        if (elect_one()) {
          tma_prefetch(b, {(tile.first_k_block + i) * BLOCK_K, weight, tile.b_batch()});
        }
      }
      return k_blocks;
    });
  }

  void load_scales(const Tile& tile, const Operand& rows, const Operand& columns) {
    ScaleLoader<ROWS> row_loader(rows, tile.first_k_block, 1, false);
    ScaleLoader<COLUMNS / COLUMNS_PER_SCALE> column_loader(columns, tile.first_k_block,
                                                           COLUMNS_PER_SCALE, PERMUTED_SCALES);
    NO_UNROLL
    for (int i = 0; i < max(tile.k_blocks, 1); i++) {
      pipe.producer_acquire();
      if (tile.k_blocks > 0) {
        row_loader.load_next(shared.row_scales[pipe.stage]);
        column_loader.load_next(shared.column_scales[pipe.stage]);
      }
      if constexpr (Config::CONSTANT_WEIGHTS) {  // preloaded weights count towards `full` through
                                                 // this warp
        shared.preload.landed[pipe.stage].wait(0);
      }
      pipe.producer_commit();
    }
  }

  // Each block of a multicast pair loads half of the weights for both.
  void load_columns(const Tile& tile, const Operand& columns, int k_block) {
    SwizzledTile<COLUMNS>& to = shared.columns[pipe.stage];
    if (Config::MULTICAST == 2 && (Config::MODE != ROW_GROUPS || tile.same_weights)) {
      const int line = blockIdx.x % Config::MULTICAST * COLUMNS / 2;
      tma_load<true>(to.at(line, 0), columns.map, columns.at(k_block, line), pipe.full(),
                     columns.evict_first);
    } else {
      UNROLL
      for (int line = 0; line < COLUMNS; line += LOADED_COLUMNS) {
        tma_load(to.at(line, 0), columns.map, columns.at(k_block, line), pipe.full(),
                 columns.evict_first);
      }
    }
  }

  void load_operands(const Tile& tile, const Operand& rows, const Operand& columns) {
    NO_UNROLL
    for (int i = 0; i < max(tile.k_blocks, 1); i++, pipe.advance()) {
      const int k_block = tile.first_k_block + i;
      pipe.producer_acquire();
      if (!elect_one()) {
        continue;
      }
      if (i == 0) {
        shared.tiles[pipe.stage] = tile;
      }
      if (Config::CONSTANT_WEIGHTS && i < preloaded) {
        arrive_expect_bytes(pipe.full(), COLUMNS * BLOCK_K);
        load_columns(tile, columns, k_block);
        continue;
      }
      arrive_expect_bytes(pipe.full(), tile.k_blocks > 0 ? (ROWS + COLUMNS) * BLOCK_K : 0);
      if (tile.k_blocks <= 0) {
        continue;
      }
      tma_load(&shared.rows[pipe.stage], rows.map, rows.at(k_block), pipe.full(), rows.evict_first);
      load_columns(tile, columns, k_block);
    }
    preloaded = 0;
  }

  // A tile with no k-blocks still takes a stage, which carries its description.
  void load(const Tile& tile) {
    const Operand tokens = {a, a_scale, tile.a_batch(), tile.token, tile.token_end, 0, false};
    const Operand weights = {b,
                             b_scale,
                             tile.b_batch(),
                             tile.weight,
                             Config::GATED ? 2 * N : N,
                             Config::MODE == WGRAD ? 0 : 7,
                             evict_weights_first,
                             N - COLUMNS / 2};
    const Operand& rows = Config::SWAP_AB ? weights : tokens;
    const Operand& columns = Config::SWAP_AB ? tokens : weights;
    if (loads_scales) {
      load_scales(tile, rows, columns);
    } else {
      load_operands(tile, rows, columns);
    }
  }

  void run(const Scheduler& scheduler) {
    scheduler.for_each_tile([&](const Tile& tile) {
      load(tile);
      return true;
    });
    Tile end = {};
    end.k_blocks = -1;
    load(end);

    // The other block must be done with this one's barriers before it ends.
    if constexpr (Config::MULTICAST == 2) {
      for (int i = 0; i < STAGES; i++) {
        pipe.producer_acquire();
        pipe.advance();
      }
    }
    cp_async_wait_all();
  }
};
