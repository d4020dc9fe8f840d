// Softmax along the stored part of each line, and its gradient. A warp owns one line, so that a full
// row of blocks is spread over many. Its second pass reads from the cache. Bound by GPU memory.
// Macros: Value; BLOCK.
#include "common.cuh"

constexpr int VEC = 16 / sizeof(Value);
struct Sizes { int Z, block_rows, rows, blocks, causal; };  // block_rows: of all heads
struct Place { int head, row, column; };

struct Line {
  int z, line, begin, end;

  Line(const int* starts, const Sizes& sizes) {
    const unsigned row = warp_index() / BLOCK % sizes.block_rows;
    z = warp_index() / BLOCK / sizes.block_rows, line = warp_index() % BLOCK;
    begin = max(starts[row], 0), end = min(starts[row + 1], sizes.blocks);
  }
  // Calls visit(block, first column, how many of the next VEC columns are seen).
  template <class Visit> void for_each_piece(const Place* places, const Sizes& sizes, Visit visit) const {
    const int column = lane_index() * VEC % BLOCK;
    for (int block = begin + lane_index() * VEC / BLOCK; block < end; block += 32 * VEC / BLOCK)
      visit(block, column, sizes.causal ? (places[block].row - places[block].column) * BLOCK + line - column + 1 : VEC);
  }
};

KERNEL(128)
softmax(Strided<Value, 3> y, Strided<const Value, 3> x, const int* starts, const Place* places, Sizes sizes,
    float scale) {
  const Line own(starts, sizes);
  float peak = -3.4e38f, total = 0.f;
  const auto read = [&](float* scores, int block, int column, int seen) {
    Vec<Value, VEC> given;
    given.load(x.at(own.z, block, own.line) + column);
    UNROLL for (int c = 0; c < VEC; c++) scores[c] = c < seen ? __fmul_rn(given[c], scale) : minus_infinity();
  };
  const auto raise_peak = [&](float other) { total *= fast_exp(peak - fmaxf(peak, other)), peak = fmaxf(peak, other); };
  own.for_each_piece(places, sizes, [&](int block, int column, int seen) {
    float scores[VEC], highest = peak;
    read(scores, block, column, seen);
    UNROLL for (float score : scores) highest = fmaxf(highest, score);
    raise_peak(highest);
    UNROLL for (float score : scores) total += fast_exp(score - peak);
  });
  UNROLL for (int step = 1; step < 32; step *= 2) raise_peak(from_xor(peak, step)), total += from_xor(total, step);
  const float inverse = total == 0.f ? 0.f : 1.f / total;
  own.for_each_piece(places, sizes, [&](int block, int column, int seen) {
    float scores[VEC];
    read(scores, block, column, seen);
    UNROLL for (int c = 0; c < VEC; c++) scores[c] = c < seen ? fast_exp(scores[c] - peak) * inverse : 0.f;
    Vec<Value, VEC>::store(y.at(own.z, block, own.line) + column, scores);
  });
}

KERNEL(128)
softmax_backward(Strided<Value, 3> dx, Strided<const Value, 3> y, Strided<const Value, 3> dy, const int* starts,
                 const Place* places, Sizes sizes, float scale) {
  const Line own(starts, sizes);
  Vec<Value, VEC> p, dp;
  const auto read = [&](int block, int column) {
    p.load(y.at(own.z, block, own.line) + column), dp.load(dy.at(own.z, block, own.line) + column);
  };
  float mean = 0.f;
  own.for_each_piece(places, sizes, [&](int block, int column, int seen) {
    read(block, column);
    UNROLL for (int c = 0; c < VEC; c++) if (c < seen) mean += p[c] * dp[c];
  });
  fold<1, 1>(&mean);
  own.for_each_piece(places, sizes, [&](int block, int column, int seen) {
    float result[VEC];
    read(block, column);
    UNROLL for (int c = 0; c < VEC; c++) result[c] = c < seen ? scale * p[c] * (dp[c] - mean) : 0.f;
    Vec<Value, VEC>::store(dx.at(own.z, block, own.line) + column, result);
  });
}
