// The producer of matmul.cu: it takes tiles, looks up their entries, and has a loader fill the
// pipeline with their k-blocks. It never follows a damaged index out of bounds.
#pragma once
#include "blocksparse/cp_async_loader.cuh"
#include "blocksparse/shared_storage.cuh"
#include "blocksparse/tma_loader.cuh"

constexpr int FIRST_PRODUCER_THREAD = 128 * CONSUMERS;

// A stage is full after its TileInfo, and after TMA's bytes or every producer thread's copies.
constexpr int PRODUCER_ARRIVALS = 1 + (Config::TMA ? 1 : CpAsyncLoader::THREADS);

template <class Loader>
struct Producer {
  SharedStorage& shared;
  PipelineState<STAGES>& pipe;
  Loader loader;
  const Entry* entries;
  const Problem& problem;

  LaneEntry look_up(const Task& task, int k_block) const {
    constexpr int COLUMN_LANES =
        (Config::SDD ? WIDE : const_max(Config::BLOCK, BLOCK_K)) / Config::BLOCK;
    constexpr int BLOCK_LANES =
        Config::SDD ? WIDE / 32 : const_max(BLOCK_K / Config::BLOCK, 1) * STRIP_BLOCKS;
    const int lane = lane_id();
    const int first = task.begin + k_block * BLOCK_K / Config::BLOCK;
    const int entry = first + (Config::SDD ? lane / 2 * 64 / Config::BLOCK : lane / STRIP_BLOCKS);
    const int column =
        first + lane < task.end && lane < COLUMN_LANES ? entries[first + lane].column : -1;
    const bool exists = entry < task.end && lane < BLOCK_LANES;
    // sdd skips only what is a whole block and a whole wgmma.
    return {column, !exists ? -1
                    : Config::SDD && Config::BLOCK != 64
                        ? 0
                        : entries[entry].blocks[lane % STRIP_BLOCKS]};
  }

  void commit(const TileInfo& info) {
    if (threadIdx.x == FIRST_PRODUCER_THREAD) {
      shared.infos[pipe.stage] = info;
      pipe.full().arrive();
    }
    if constexpr (Config::TMA) {
      pipe.advance();
    } else {
      pipe.producer_commit();
    }
  }

  // A tile with no k-blocks still takes a stage, which carries its TileInfo.
  void load_tile(TileInfo info) {
    const Task task = info.task;
    const int k_blocks = Config::SDD
                             ? ceil_div(problem.dense, BLOCK_K)
                             : ceil_div((task.end - task.begin) * i64(Config::BLOCK), BLOCK_K);
    info.k_blocks = k_blocks * PASSES;
    NO_UNROLL
    for (int pass = 0; pass < (k_blocks ? PASSES : 1); pass++) {
      loader.start_pass(info, pass);
      LaneEntry next = look_up(task, 0);  // a k-block ahead, so that no copy waits for the index
      NO_UNROLL
      for (int k_block = 0; k_block < max(k_blocks, 1); k_block++) {
        const bool bad_column = next.column < -1 || next.column >= problem.columns / Config::BLOCK;
        const bool bad_block = next.block >= problem.blocks;
        const LaneEntry entry = {bad_column ? -1 : next.column, bad_block ? -1 : next.block};
        info.mask = ballot(entry.block >= 0);
        info.bad |= ballot(bad_column || bad_block) != 0;
        if (!Config::SDD) {
          next = look_up(task, k_block + 1);
        }

        pipe.producer_acquire();
        loader.load(shared.stages[pipe.stage], pipe.full(), info, k_block, entry);
        commit(info);
      }
    }
  }

  void check_and_load_tile(const Task* tasks, int tile) {
    const int z = tile / problem.tasks / problem.dense_tiles;
    const int first_wide = tile / problem.tasks % problem.dense_tiles * WIDE;
    TileInfo info = {tasks[tile % problem.tasks], z, first_wide};
    Task& task = info.task;
    const bool has_a_place = unsigned(task.head) < problem.H &&
                             unsigned(task.strip) < ceil_div(problem.rows, STRIP) &&
                             task.slot < problem.slots;
    info.bad = task.begin < 0 || task.end < task.begin || task.end > problem.entries;
    if (info.bad) {
      task.begin = 0;
      task.end = 0;
    }
    if (Config::SDD) {
      task.begin += info.first_wide / Config::BLOCK;
    }
    if (has_a_place && !(Config::SDD && task.begin >= task.end)) {
      load_tile(info);
    }
  }

  // With a `tile_counter` the blocks take tiles as they come free, and otherwise in turn.
  void run(const Task* tasks, int* tile_counter) {
    if (threadIdx.x >= FIRST_PRODUCER_THREAD + Loader::THREADS) {
      return;
    }
    const int tiles = problem.Z * problem.dense_tiles * problem.tasks;
    int parity = 0;
    for (int tile = blockIdx.x; tile < tiles; parity ^= 1) {
      check_and_load_tile(tasks, tile);
      if (!tile_counter) {
        tile += gridDim.x;
        continue;
      }
      if (threadIdx.x == FIRST_PRODUCER_THREAD) {
        shared.next_tile[parity] = gridDim.x + atomicAdd(tile_counter, 1);
      }
      if constexpr (Config::TMA) {
        __syncwarp();
      } else {
        sync_warpgroups();
      }
      tile = shfl(shared.next_tile[parity], 0);
    }

    TileInfo end = {};
    end.k_blocks = -1;
    pipe.producer_acquire();
    if (Config::TMA && threadIdx.x == FIRST_PRODUCER_THREAD) {
      pipe.full().arrive();  // in the loader's place
    }
    commit(end);
    cp_async_wait_all();
  }
};
