// One warp loads the k-blocks of matmul.cu by TMA, a lane for each tile of 64 x 64 that will be
// used. That takes blocks of 64 or 128, and maps that have an operand's two batch dimensions as
// one.
#pragma once
#include "blocksparse/mma.cuh"
#include "common/ptx_tma.cuh"

struct TmaLoader {
  static constexpr int THREADS = 32;
  static constexpr int WIDE_TILES = WIDE / 64;

  // Where a tile comes from. Past an operand's end it is zeros.
  struct Source {
    bool is_used;
    int matrix, line, k;

    TmaCoordinates at(bool k_major) const {
      return {k_major ? k : line, k_major ? line : k, matrix};
    }
  };

  const TensorMap& wide;
  const TensorMap& strip;
  const Problem& problem;

  void start_pass(const TileInfo&, int) {}

  Source wide_source(const TileInfo& info, int k_block, int slab, int column) const {
    const int matrix = info.z * problem.H + info.task.head;
    const int first_column = column < 0 ? problem.columns : column * Config::BLOCK;
    if constexpr (Config::SDD) {
      const bool is_used = info.mask >> mask_bit(slab, 0, 0) & 3;
      return {is_used, matrix, first_column + slab * 64 % Config::BLOCK, k_block * BLOCK_K};
    }
    return {true, matrix, info.first_wide + slab * 64,
            first_column + k_block * BLOCK_K % Config::BLOCK};
  }

  Source strip_source(const TileInfo& info, int k_block, int half, int block) const {
    if constexpr (Config::SDD) {
      constexpr unsigned OF_EVERY_SLAB = 0x55555555;
      const bool is_used = info.mask >> half & OF_EVERY_SLAB;
      const int line = info.task.strip * STRIP + half * 64;
      return {is_used, info.z * problem.H + info.task.head, line, k_block * BLOCK_K};
    }
    // A strip of one block is multiplied even if a damaged index leaves that out.
    const int matrix = block < 0 ? problem.Z * problem.blocks : info.z * problem.blocks + block;
    return {block >= 0 || STRIP_BLOCKS == 1, matrix, half * 64 % Config::BLOCK,
            k_block * BLOCK_K % Config::BLOCK};
  }

  // `full` then waits for these tiles too.
  void load(Stage& stage, Mbarrier& full, const TileInfo& info, int k_block,
            LaneEntry entry) const {
    const bool is_wide = lane_id() < WIDE_TILES;
    const int tile = is_wide ? lane_id() : lane_id() - WIDE_TILES;
    const int column = shfl(entry.column, Config::SDD ? tile * 64 / Config::BLOCK : 0);
    const int block = shfl(entry.block, tile * 64 / Config::BLOCK);
    const Source source = is_wide ? wide_source(info, k_block, tile, column)
                                  : strip_source(info, k_block, tile, block);
    const bool is_used = source.is_used && (is_wide || tile < STRIP / 64) && info.k_blocks > 0;
    const int bytes = __popc(ballot(is_used)) * sizeof(SwizzledTile<64>);
    if (lane_id() == 0) {
      arrive_expect_bytes(full, bytes);
    }
    if (is_used && is_wide) {
      tma_load(&stage.wide[tile], wide, source.at(Config::WIDE_K_MAJOR), full, false);
    } else if (is_used) {
      tma_load(&stage.strip[tile], strip, source.at(Config::STRIP_K_MAJOR), full, false);
    }
    __syncwarp();
  }
};
