// A whole warpgroup gathers the k-blocks of matmul.cu by cp.async, which takes any block and
// strides.
//
// Operands are [term, z, head or block, line, k]. With TERMS of 3 they are float32 values, split
// into three bfloat16 from the largest to the smallest.
#pragma once
#include "blocksparse/mma.cuh"
#include "common/tensor.cuh"

// A pass multiplies one term of each operand. Of nine pairs, the six largest give float32's
// accuracy. Hexadecimal digit i, from the right, is the term of pass i: the small ones come first.
constexpr int PASSES = Config::TERMS == 3 ? 6 : 1;
constexpr int WIDE_TERMS = Config::TERMS == 3 ? 0x001012 : 0;
constexpr int STRIP_TERMS = Config::TERMS == 3 ? 0x010210 : 0;

using Operand = Strided<const Config::Value, 5>;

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
    return shfl(lane_column, i / Config::BLOCK) + skipped + i % Config::BLOCK;
  }
};

struct WithinBlockAxis {
  unsigned skipped;
  unsigned end = ~0u;

  unsigned operator()(unsigned i) const { return skipped + i % Config::BLOCK; }
};

// These give the matrix that a line and k of a stage come from, and may clear `present`.
struct OneMatrix {
  const Config::Value* start;

  const Config::Value* operator()(int, int, bool&) const { return start; }
};

struct StoredBlocks {
  const Config::Value* lane_block;  // ordered as the bits of `mask`
  unsigned mask;

  const Config::Value* operator()(unsigned line, unsigned k, bool& present) const {
    const int lane = k / Config::BLOCK * STRIP_BLOCKS + line / Config::BLOCK;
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
  const unsigned pitch = x.strides[K_MAJOR ? 3 : 4] * sizeof(Config::Value);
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
      const Config::Value* in_first_row =
          matrix_of(stage_line, stage_k(j), present) + (K_MAJOR ? ks[j] : line);
      const char* from = (const char*)in_first_row + u64(K_MAJOR ? line : ks[j]) * pitch;
      cp_async<16>(to + (i * OWN_KS + j) * 16 * 128, from, present);
    }
  }
}

struct CpAsyncLoader {
  static constexpr int THREADS = 128;

  const Operand& wide;
  const Operand& strip;
  const Problem& problem;
  const Config::Value* wide_start;
  const Config::Value* strip_start;

  void start_pass(const TileInfo& info, int pass) {
    wide_start = wide.at(WIDE_TERMS >> pass * 4 & 3, info.z, info.task.head);
    strip_start = strip.at(STRIP_TERMS >> pass * 4 & 3, info.z, Config::SDD ? info.task.head : 0);
  }

  void load(Stage& stage, Mbarrier&, const TileInfo& info, int k_block, LaneEntry entry) const {
    const unsigned skipped = Config::SDD ? 0 : k_block * BLOCK_K % Config::BLOCK;
    const EntryAxis along_entries = {entry.column * Config::BLOCK, skipped,
                                     unsigned(problem.columns)};
    if constexpr (Config::SDD) {
      const DenseAxis along_k = {k_block * BLOCK_K, unsigned(problem.dense)};
      const DenseAxis along_strip = {info.task.strip * STRIP, unsigned(problem.rows)};
      copy_tiles<Config::WIDE_K_MAJOR>(stage.wide, wide, along_entries, along_k,
                                       OneMatrix{wide_start});
      copy_tiles<Config::STRIP_K_MAJOR>(stage.strip, strip, along_strip, along_k,
                                        OneMatrix{strip_start});
    } else {
      const DenseAxis along_dense = {info.first_wide, unsigned(problem.dense)};
      copy_tiles<Config::WIDE_K_MAJOR>(stage.wide, wide, along_dense, along_entries,
                                       OneMatrix{wide_start});
      const StoredBlocks blocks = {strip_start + entry.block * strip.strides[2], info.mask};
      copy_tiles<Config::STRIP_K_MAJOR>(stage.strip, strip, WithinBlockAxis{0},
                                        WithinBlockAxis{skipped}, blocks);
    }
  }
};
