// A tile of a block-sparse product, and the tensor cores' work on one k-block of it.
//
// A tile is a strip (layout.cuh) by WIDE lines, and a k-block is 64 values of K.
//   dsd, dds  The wide lines are the dense operand's. K runs along the strip's entries, and each
//             stored block is multiplied by itself, so that absent ones cost nothing.
//   sdd       The wide lines are those of some entries, side by side.
// The wide side is the tensor cores' side of 64, so that the other can be as narrow as a block.
#pragma once
#include "blocksparse/layout.cuh"
#include "common/pipeline.cuh"

constexpr int CONSUMERS = 2;
constexpr int BLOCK_K = 64;
constexpr int WIDE = 64 * Config::SLABS * CONSUMERS;
constexpr int STRIP_BLOCKS = STRIP / Config::BLOCK;

// The rows of a strip that are multiplied, or skipped, together.
constexpr int MMA_N = Config::SDD && Config::BLOCK < 64 ? STRIP : Config::BLOCK;

using Entry = StripEntry<Config::BLOCK>;

// What the producer tells the consumers with each k-block.
struct TileInfo {
  Task task;
  int z;
  int first_wide;
  int k_blocks;   // of the whole tile; -1 when no tile is left
  unsigned mask;  // which products of this k-block to run: see mask_bit
  bool bad;       // the index is damaged, and the tile gives NaN
};

// A producer lane's share of a k-block's entries: one block column and one stored block, or -1.
struct LaneEntry {
  int column, block;
};

// Each tile of 64 x 64 has a row for whichever of lines and K is not contiguous.
struct Stage {
  SwizzledTile<64> wide[WIDE / 64];
  SwizzledTile<64> strip[STRIP / 64];
};

using Accumulators = float[Config::SLABS][STRIP / MMA_N][MMA_N / 2];

constexpr int mask_bit(int slab, int k, int part) {
  return Config::SDD ? slab * 2 + part : k / Config::BLOCK * STRIP_BLOCKS + part;
}

// Skips clear bits by halves, since each branch taken costs about as much as a small product.
template <int FIRST, int COUNT, class Visit>
void for_each_bit(unsigned bits, Visit visit) {
  if (COUNT <= 4 && !(bits & ((1 << COUNT) - 1) << FIRST)) {
    return;
  }
  if constexpr (COUNT == 1) {
    visit(FIRST);
  } else {
    for_each_bit<FIRST, COUNT / 2>(bits, visit);
    for_each_bit<FIRST + COUNT / 2, COUNT / 2>(bits, visit);
  }
}

constexpr int TILE_STRIDE = SwizzledTile<64>::DESCRIPTOR_STRIDE;
constexpr int ROW_STRIDE = SwizzledTile<1>::DESCRIPTOR_STRIDE;

template <bool K_MAJOR>
unsigned descriptor_at(unsigned first, int line, int k) {
  return first + (K_MAJOR ? line * ROW_STRIDE + k / 8
                          : line / 64 * TILE_STRIDE + line % 64 / 8 + k * ROW_STRIDE);
}

// Leaves the products running.
inline void multiply_by_wgmma(Accumulators& acc, Stage& stage, int consumer, unsigned mask) {
  // The values of K, and the slabs, that one bit of the mask covers.
  constexpr int K_PER_BIT = Config::SDD ? BLOCK_K : const_min(Config::BLOCK, BLOCK_K);
  constexpr int SLABS_PER_BIT = Config::SDD ? 1 : Config::SLABS;
  // A transposed operand of 128 lines spans two tiles. Bits 16 and up give their distance.
  constexpr unsigned LEADING_OFFSET = TILE_STRIDE << 16;
  const unsigned start = wgmma_descriptor(&stage);
  const unsigned wide = start + consumer * Config::SLABS * TILE_STRIDE;
  const unsigned strip = start + WIDE * ROW_STRIDE + LEADING_OFFSET;
  wgmma_fence();
  if (Config::SDD) {
    mask >>= consumer * Config::SLABS * 2;
  }
  UNROLL
  for (int first_k = 0; first_k < BLOCK_K; first_k += K_PER_BIT) {
    UNROLL
    for (int first_slab = 0; first_slab < Config::SLABS; first_slab += SLABS_PER_BIT) {
      const unsigned bits =
          !Config::SDD && STRIP_BLOCKS == 1 ? 1 : mask >> mask_bit(first_slab, first_k, 0);
      for_each_bit<0, STRIP / MMA_N>(bits, [&](int part) {
        UNROLL
        for (int k = first_k; k < first_k + K_PER_BIT; k += 16) {
          UNROLL
          for (int slab = first_slab; slab < first_slab + SLABS_PER_BIT; slab++) {
            const unsigned a = descriptor_at<Config::WIDE_K_MAJOR>(wide, slab * 64, k);
            const unsigned b = descriptor_at<Config::STRIP_K_MAJOR>(strip, part * MMA_N, k);
            wgmma<Config::Value, !Config::WIDE_K_MAJOR, !Config::STRIP_K_MAJOR>(acc[slab][part], a,
                                                                                b);
          }
        }
      });
    }
  }
  wgmma_commit();
}

// Loads 16 lines by 16 values of K. The four matrices are ordered as mma.sync's A operand, or as
// two of its B operands.
template <bool K_MAJOR, bool IS_A>
void load_fragment(unsigned* x, SwizzledTile<64>* tiles, int line, int k) {
  const int lane = lane_id();
  const int low = lane / 8 % 2 * 8;
  const int high = lane / 16 * 8;
  line += IS_A ? low : high;
  k += IS_A ? high : low;
  SwizzledTile<64>& tile = tiles[line / 64];
  ldmatrix<4, !K_MAJOR>(
      x, K_MAJOR ? tile.at(line % 64 + lane % 8, k * 2) : tile.at(k + lane % 8, line % 64 * 2));
}

inline void multiply_by_mma_sync(Accumulators& acc, Stage& stage, int consumer, unsigned mask) {
  UNROLL
  for (int k = 0; k < BLOCK_K; k += 16) {
    UNROLL
    for (int s = 0; s < Config::SLABS; s++) {
      const int slab = consumer * Config::SLABS + s;
      unsigned a[4];
      load_fragment<Config::WIDE_K_MAJOR, true>(a, stage.wide,
                                                slab * 64 + threadIdx.x / 32 % 4 * 16, k);
      UNROLL
      for (int part = 0; part < STRIP / MMA_N; part++) {
        if (mask >> mask_bit(slab, k, part) & 1) {
          UNROLL
          for (int n = 0; n < MMA_N; n += 16) {
            unsigned b[4];
            load_fragment<Config::STRIP_K_MAJOR, false>(b, stage.strip, part * MMA_N + n, k);
            mma_sync<Config::Value>(acc[s][part] + n / 2, a, b);
            mma_sync<Config::Value>(acc[s][part] + n / 2 + 4, a, b + 2);
          }
        }
      }
    }
  }
}

inline void multiply(Accumulators& acc, Stage& stage, int consumer, unsigned mask) {
  if constexpr (Config::WGMMA) {
    multiply_by_wgmma(acc, stage, consumer, mask);
  } else {
    multiply_by_mma_sync(acc, stage, consumer, mask);
  }
}
