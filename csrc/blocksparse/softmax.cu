// Softmax along the stored part of each row, and its gradient.
// A warp owns one row, so that a full row of blocks is spread over many. Its second pass reads from
// the cache. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                 // of the operands
  static constexpr int BLOCK = PLANNED;  // the side of a layout's block
};

#include "blocksparse/layout.cuh"
#include "common/online_softmax.cuh"
#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int VEC = 16 / sizeof(Config::Value);

// `block_rows` counts those of all the heads.
struct SoftmaxProblem {
  int block_rows, blocks, causal;
};

// This warp's row, within a run of stored blocks.
struct SparseRow {
  int z;
  int row;
  int first_block;
  int end_block;

  SparseRow(const int* row_starts, const SoftmaxProblem& problem) {
    const unsigned block_row = global_warp_id() / Config::BLOCK % problem.block_rows;
    z = global_warp_id() / Config::BLOCK / problem.block_rows;
    row = global_warp_id() % Config::BLOCK;
    first_block = max(row_starts[block_row], 0);
    end_block = min(row_starts[block_row + 1], problem.blocks);
  }

  template <class T>
  T* in(const Strided<T, 3>& x, int block, int column) const {
    return x.at(z, block, row) + column;
  }

  // Calls visit(block, column, visible) for this lane's vectors, whose first `visible` count.
  template <class Visit>
  void for_each_vector(const BlockPlace* places, bool causal, Visit visit) const {
    const int column = lane_id() * VEC % Config::BLOCK;
    for (int block = first_block + lane_id() * VEC / Config::BLOCK; block < end_block;
         block += 32 * VEC / Config::BLOCK) {
      const int visible =
          causal ? (places[block].row - places[block].column) * Config::BLOCK + row - column + 1
                 : VEC;
      visit(block, column, visible);
    }
  }
};

inline void load_scores(float (&scores)[VEC], const Config::Value* from, int visible, float scale) {
  Vec<Config::Value, VEC> given;
  given.load(from);
  UNROLL
  for (int c = 0; c < VEC; c++) {
    scores[c] = c < visible ? __fmul_rn(given[c], scale) : minus_infinity();
  }
}

KERNEL(128)
blocksparse_softmax(Strided<Config::Value, 3> y, Strided<const Config::Value, 3> x,
                    const int* row_starts, const BlockPlace* places, SoftmaxProblem problem,
                    float scale) {
  const SparseRow row(row_starts, problem);
  OnlineSoftmax<Exponential::NATURAL> softmax;
  row.for_each_vector(places, problem.causal, [&](int block, int column, int visible) {
    float scores[VEC];
    load_scores(scores, row.in(x, block, column), visible, scale);
    float highest = softmax.maximum;
    UNROLL
    for (float score : scores) {
      highest = fmaxf(highest, score);
    }
    softmax.raise_maximum(highest);
    UNROLL
    for (float score : scores) {
      softmax.add(score);
    }
  });
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    softmax.raise_maximum(shfl_xor(softmax.maximum, step));
    softmax.sum += shfl_xor(softmax.sum, step);
  }

  const float reciprocal = softmax.sum == 0.f ? 0.f : 1.f / softmax.sum;
  row.for_each_vector(places, problem.causal, [&](int block, int column, int visible) {
    float scores[VEC];
    load_scores(scores, row.in(x, block, column), visible, scale);
    UNROLL
    for (int c = 0; c < VEC; c++) {
      scores[c] = c < visible ? softmax.weight(scores[c]) * reciprocal : 0.f;
    }
    Vec<Config::Value, VEC>::store(row.in(y, block, column), scores);
  });
}

// dx = scale * y * (dy - sum(y * dy))
KERNEL(128)
blocksparse_softmax_backward(Strided<Config::Value, 3> dx, Strided<const Config::Value, 3> y,
                             Strided<const Config::Value, 3> dy, const int* row_starts,
                             const BlockPlace* places, SoftmaxProblem problem, float scale) {
  const SparseRow row(row_starts, problem);
  Vec<Config::Value, VEC> p;
  Vec<Config::Value, VEC> dp;
  float mean = 0.f;
  row.for_each_vector(places, problem.causal, [&](int block, int column, int visible) {
    p.load(row.in(y, block, column));
    dp.load(row.in(dy, block, column));
    UNROLL
    for (int c = 0; c < VEC; c++) {
      if (c < visible) {
        mean += p[c] * dp[c];
      }
    }
  });
  mean = warp_sum(mean);

  row.for_each_vector(places, problem.causal, [&](int block, int column, int visible) {
    p.load(row.in(y, block, column));
    dp.load(row.in(dy, block, column));
    float result[VEC];
    UNROLL
    for (int c = 0; c < VEC; c++) {
      result[c] = c < visible ? scale * p[c] * (dp[c] - mean) : 0.f;
    }
    Vec<Config::Value, VEC>::store(row.in(dx, block, column), result);
  });
}
