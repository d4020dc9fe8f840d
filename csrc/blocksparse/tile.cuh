// A tile of a block-sparse product, and the tensor cores' work on one step of it.
//
// A strip is 128 lines of the layout: one or several rows of blocks. Its entries are the columns in
// which any of them has a block. A tile is a strip by WIDE lines, and a step is 64 values of K.
//   dsd, dds  The wide lines are the dense operand's. K runs along the strip's entries, and each
//             stored block is multiplied by itself, so that absent ones cost nothing.
//   SAMPLED   (sdd) The wide lines are those of some entries, side by side.
// The wide side is the tensor cores' side of 64, so that the other can be as narrow as a block.
// Macros: Value; BLOCK; SAMPLED; SLABS (of 64 wide lines, for each of two warpgroups); WGMMA;
// WIDE_BY_K, STRIP_BY_K (whether that operand is contiguous along K).
#pragma once
#include "pipeline.cuh"

constexpr int STRIP = 128, WIDE = 128 * SLABS, STACKED = STRIP / BLOCK;
// The lines of a strip that are multiplied, or skipped, together.
constexpr int PART = SAMPLED && BLOCK < 64 ? STRIP : BLOCK;

// These two are the records of blocksparse/index.py. A `slot` of -1 is a whole strip.
struct Task { int head, strip, begin, end, slot; };
struct Entry { int column, blocks[STACKED]; };

// `lines` and `columns` are the layout's sides; `dense` is the free size, and `width` its tiles.
struct Sizes { int Z, H, lines, columns, dense, width, blocks, tasks, entries, slots; };
// What the multiplying warps learn with each step. A tile without steps still takes a stage.
struct Note { Task task; int z, first, steps; unsigned mask; bool bad; };

// A panel has 64 lines by 64 values of K, with a row for whichever is not contiguous.
struct Stage { Panel<64> wide[WIDE / 64], strip[STRIP / 64]; };
using Sums = float[SLABS][STRIP / PART][PART / 2];

// The bit of a step's mask that tells whether to multiply.
constexpr int mask_bit(int slab, int k, int part) { return SAMPLED ? slab * 2 + part : k / BLOCK * STACKED + part; }

// Loads, for mma.sync, lines `line` to `line + 15` at `k` to `k + 15`. The four matrices are ordered
// for its first operand, or as two of its second.
template <bool BY_K, bool FIRST> void load_fragment(unsigned* x, Panel<64>* panels, int line, int k) {
  const int lane = lane_index(), low = lane / 8 % 2 * 8, high = lane / 16 * 8;
  line += FIRST ? low : high, k += FIRST ? high : low;
  load_matrices<4, !BY_K>(x,
      BY_K ? panels[line / 64].at(line % 64 + lane % 8, k * 2) : panels[line / 64].at(k + lane % 8, line % 64 * 2));
}

// Skips clear bits by halves, since each branch taken costs about as much as a small product.
template <int FIRST, int COUNT, class Visit> void for_each_bit(unsigned bits, Visit visit) {
  if (COUNT <= 4 && !(bits & ((1 << COUNT) - 1) << FIRST)) return;
  if constexpr (COUNT == 1) visit(FIRST);
  else for_each_bit<FIRST, COUNT / 2>(bits, visit), for_each_bit<FIRST + COUNT / 2, COUNT / 2>(bits, visit);
}

// With WGMMA, the products are left running.
inline void multiply(Sums& sums, Stage& stage, int group, unsigned mask) {
#if WGMMA
  // The second panel of a transposed operand lies 512 units after the first.
  const auto at = [](unsigned first, bool by_k, int line, int k) {
    return first + (by_k ? line * 8 + k / 8 : line / 64 * 512 + line % 64 / 8 + k * 8);
  };
  const unsigned start = describe(&stage), wide = start + group * SLABS * 512, strip = start + WIDE * 8 + (512 << 16);
  wgmma_begin();
  if (SAMPLED) mask >>= group * SLABS * 2;
  constexpr int SAME_K = SAMPLED ? 64 : at_most(BLOCK, 64), SAME_SLABS = SAMPLED ? 1 : SLABS;  // under one bit
  UNROLL for (int k0 = 0; k0 < 64; k0 += SAME_K) UNROLL for (int s0 = 0; s0 < SLABS; s0 += SAME_SLABS)
    for_each_bit<0, STRIP / PART>(!SAMPLED && STACKED == 1 ? 1 : mask >> mask_bit(s0, k0, 0), [&](int part) {
      UNROLL for (int k = k0; k < k0 + SAME_K; k += 16) UNROLL for (int s = s0; s < s0 + SAME_SLABS; s++)
        wgmma<Value, !WIDE_BY_K,
            !STRIP_BY_K>(sums[s][part], at(wide, WIDE_BY_K, s * 64, k), at(strip, STRIP_BY_K, part * PART, k));
    });
  wgmma_commit();
#else
  UNROLL for (int k = 0; k < 64; k += 16) UNROLL for (int s = 0; s < SLABS; s++) {
    unsigned a[4], b[4];
    load_fragment<WIDE_BY_K, true>(a, stage.wide, (group * SLABS + s) * 64 + threadIdx.x / 32 % 4 * 16, k);
    UNROLL for (int part = 0; part < STRIP / PART; part++) if (mask >> mask_bit(group * SLABS + s, k, part) & 1)
      UNROLL for (int n = 0; n < PART; n += 16) {
        load_fragment<STRIP_BY_K, false>(b, stage.strip, part * PART + n, k);
        mma(Value{}, sums[s][part] + n / 2, a, b), mma(Value{}, sums[s][part] + n / 2 + 4, a, b + 2);
      }
  }
#endif
}
