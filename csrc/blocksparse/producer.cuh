// The producer warpgroup of matmul.cu: it takes tiles, and gathers their k-blocks into the pipeline
// by cp.async. It never follows a damaged index out of bounds.
//
// Operands are [term, z, head or block, line, k]. With TERMS of 3 they are float32 values, split
// into three bfloat16 from the largest to the smallest.
//
// Macros: those of shared_storage.cuh; TERMS.
#pragma once
#include "blocksparse/shared_storage.cuh"

// A pass multiplies one term of each operand. Of nine pairs, the six largest give float32's
// accuracy. Hexadecimal digit i, from the right, is the term of pass i: the small ones come first.
constexpr int PASSES = TERMS == 3 ? 6 : 1;
constexpr int WIDE_TERMS = TERMS == 3 ? 0x001012 : 0;
constexpr int STRIP_TERMS = TERMS == 3 ? 0x010210 : 0;

constexpr int FIRST_PRODUCER_THREAD = 128 * CONSUMERS;

using Operand = Strided<const Value, 5>;

// These map a stage's lines, or its values of K, to an operand's. Those from `end` on are zeros.
struct DenseAxis {
  int first;
  unsigned end;

  unsigned operator()(unsigned i) const { return first + i; }
};

struct EntryAxis {
  int lane_column;   // lane i has the first column of entry i
  unsigned skipped;  // columns of a block that earlier k-blocks took
  unsigned end;

  unsigned operator()(unsigned i) const {
    return shfl(lane_column, i / BLOCK) + skipped + i % BLOCK;
  }
};

struct WithinBlockAxis {
  unsigned skipped;
  unsigned end = ~0u;

  unsigned operator()(unsigned i) const { return skipped + i % BLOCK; }
};

// These give the matrix that a line and k of a stage come from, and may clear `present`.
struct OneMatrix {
  const Value* start;

  const Value* operator()(int, int, bool&) const { return start; }
};

struct StoredBlocks {
  const Value* lane_block;  // ordered as the bits of `mask`
  unsigned mask;

  const Value* operator()(unsigned line, unsigned k, bool& present) const {
    const int lane = k / BLOCK * STRIP_BLOCKS + line / BLOCK;
    present = mask >> lane & 1;
    return shfl(lane_block, lane);
  }
};

// Copies this thread's 16-byte pieces of one operand's tiles.
template <bool K_MAJOR, int COUNT, class LineAxis, class KAxis, class Matrices>
void copy_tiles(SwizzledTile<64> (&tiles)[COUNT], const Operand& x, LineAxis line_axis,
                KAxis k_axis, Matrices matrix_of) {
  constexpr int OWN_LINES = K_MAJOR ? COUNT * 4 : COUNT;
  constexpr int OWN_KS = K_MAJOR ? 1 : 4;
  const int piece = threadIdx.x % 8 * 8;
  const int row = threadIdx.x % 128 / 8;
  const unsigned pitch = x.strides[K_MAJOR ? 3 : 4] * sizeof(Value);
  const auto stage_k = [&](int j) { return K_MAJOR ? piece : j * 16 + row; };
  unsigned char* to = tiles[0].at(row, piece * 2);
  unsigned ks[OWN_KS];
  UNROLL
  for (int j = 0; j < OWN_KS; j++) {
    ks[j] = k_axis(stage_k(j));
  }
  UNROLL
  for (int i = 0; i < OWN_LINES; i++) {
    const int stage_line = K_MAJOR ? i * 16 + row : i * 64 + piece;
    const unsigned line = line_axis(stage_line);
    UNROLL
    for (int j = 0; j < OWN_KS; j++) {
      bool present = line < line_axis.end & ks[j] < k_axis.end;
      const Value* in_first_row =
          matrix_of(stage_line, stage_k(j), present) + (K_MAJOR ? ks[j] : line);
      const char* from = (const char*)in_first_row + u64(K_MAJOR ? line : ks[j]) * pitch;
      cp_async<16>(to + (i * OWN_KS + j) * 16 * 128, from, present);
    }
  }
}

struct Producer {
  SharedStorage& shared;
  PipelineState<STAGES>& pipe;
  const Operand& wide;
  const Operand& strip;
  const Entry* entries;
  const Problem& problem;

  // A lane's share of a k-block's entries: one block column and one stored block, or -1.
  struct LaneEntry {
    int column, block;
  };

  LaneEntry look_up(const Task& task, int k_block) const {
    constexpr int COLUMN_LANES = (SDD ? WIDE : const_max(BLOCK, BLOCK_K)) / BLOCK;
    constexpr int BLOCK_LANES = SDD ? WIDE / 32 : const_max(BLOCK_K / BLOCK, 1) * STRIP_BLOCKS;
    const int lane = lane_id();
    const int first = task.begin + k_block * BLOCK_K / BLOCK;
    const int entry = first + (SDD ? lane / 2 * 64 / BLOCK : lane / STRIP_BLOCKS);
    const int column =
        first + lane < task.end && lane < COLUMN_LANES ? entries[first + lane].column : -1;
    const bool exists = entry < task.end && lane < BLOCK_LANES;
    // sdd skips only what is a whole block and a whole wgmma.
    return {column, !exists              ? -1
                    : SDD && BLOCK != 64 ? 0
                                         : entries[entry].blocks[lane % STRIP_BLOCKS]};
  }

  void copy_stage(const TileInfo& info, int k_block, int column, int block, const Value* wide_start,
                  const Value* strip_start) {
    Stage& stage = shared.stages[pipe.stage];
    const unsigned skipped = SDD ? 0 : k_block * BLOCK_K % BLOCK;
    const EntryAxis along_entries = {column, skipped, unsigned(problem.columns)};
    if constexpr (SDD) {
      const DenseAxis along_k = {k_block * BLOCK_K, unsigned(problem.dense)};
      const DenseAxis along_strip = {info.task.strip * STRIP, unsigned(problem.rows)};
      copy_tiles<WIDE_K_MAJOR>(stage.wide, wide, along_entries, along_k, OneMatrix{wide_start});
      copy_tiles<STRIP_K_MAJOR>(stage.strip, strip, along_strip, along_k, OneMatrix{strip_start});
    } else {
      const DenseAxis along_dense = {info.first_wide, unsigned(problem.dense)};
      copy_tiles<WIDE_K_MAJOR>(stage.wide, wide, along_dense, along_entries, OneMatrix{wide_start});
      const StoredBlocks blocks = {strip_start + block * strip.strides[2], info.mask};
      copy_tiles<STRIP_K_MAJOR>(stage.strip, strip, WithinBlockAxis{0}, WithinBlockAxis{skipped},
                                blocks);
    }
  }

  // A tile with no k-blocks still takes a stage, which carries its TileInfo.
  void load_tile(TileInfo info) {
    const Task task = info.task;
    const int k_blocks = SDD ? ceil_div(problem.dense, BLOCK_K)
                             : ceil_div((task.end - task.begin) * i64(BLOCK), BLOCK_K);
    info.k_blocks = k_blocks * PASSES;
    NO_UNROLL
    for (int pass = 0; pass < (k_blocks ? PASSES : 1); pass++) {
      const Value* wide_start = wide.at(WIDE_TERMS >> pass * 4 & 3, info.z, task.head);
      const Value* strip_start = strip.at(STRIP_TERMS >> pass * 4 & 3, info.z, SDD ? task.head : 0);
      LaneEntry next = look_up(task, 0);  // a k-block ahead, so that no copy waits for the index
      NO_UNROLL
      for (int k_block = 0; k_block < max(k_blocks, 1); k_block++) {
        const bool bad_column = next.column < -1 || next.column >= problem.columns / BLOCK;
        const bool bad_block = next.block >= problem.blocks;
        const int column = (bad_column ? -1 : next.column) * BLOCK;
        const int block = bad_block ? -1 : next.block;
        info.mask = ballot(block >= 0);
        info.bad |= ballot(bad_column || bad_block) != 0;
        if (!SDD) {
          next = look_up(task, k_block + 1);
        }

        pipe.producer_acquire();
        copy_stage(info, k_block, column, block, wide_start, strip_start);
        if (threadIdx.x == FIRST_PRODUCER_THREAD) {
          shared.infos[pipe.stage] = info;
          pipe.full().arrive();
        }
        pipe.producer_commit();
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
    if (SDD) {
      task.begin += info.first_wide / BLOCK;
    }
    if (has_a_place && !(SDD && task.begin >= task.end)) {
      load_tile(info);
    }
  }

  // With a `tile_counter` the blocks take tiles as they come free, and otherwise in turn.
  void run(const Task* tasks, int* tile_counter) {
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
      sync_warpgroups();
      tile = shfl(shared.next_tile[parity], 0);
    }

    pipe.producer_acquire();
    if (threadIdx.x == FIRST_PRODUCER_THREAD) {
      shared.infos[pipe.stage].k_blocks = -1;
      pipe.full().arrive();
    }
    pipe.producer_commit();
    cp_async_wait_all();
  }
};
