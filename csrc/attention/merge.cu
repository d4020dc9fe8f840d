// Merges partial attention results by their log-sum-exps, in a fixed order: the second kernel of
// split-KV attention, and `merge_attention`.
//
// A row is one head of one token. Its warps take `lanes` * VEC columns at a time, and each group of
// `lanes` lanes in a warp takes some of the parts.
// Bound by the latency of L2 for a few rows, and by GPU memory for many.
#include "common/numeric.cuh"

struct Config {
  using Part = PLANNED;                // of the partial results
  using Result = PLANNED;              // of the merged result
  static constexpr int VEC = PLANNED;  // columns for a lane
};

#include "attention/splits.cuh"
#include "common/online_softmax.cuh"
#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int BATCH = 4;  // parts that a lane has in flight

// A lane's columns of a row, weighted by the parts' log-sum-exps.
struct Accumulator {
  OnlineSoftmax<Exponential::NATURAL> softmax;
  float columns[Config::VEC] = {};

  void raise_maximum(float lse) {
    const float factor = softmax.raise_maximum(lse);
    UNROLL
    for (int c = 0; c < Config::VEC; c++) {
      columns[c] *= factor;
    }
  }

  void add(const Vec<Config::Part, Config::VEC>& part, float lse) {
    const float weight = softmax.add(lse);
    // A part that saw no key may hold anything.
    UNROLL
    for (int c = 0; c < Config::VEC; c++) {
      if (weight != 0.f) {
        columns[c] += weight * part[c];
      }
    }
  }

  // Joins the groups of `lanes` lanes.
  void reduce_across_groups(int lanes) {
    for (int step = lanes; step < 32; step *= 2) {
      raise_maximum(shfl_xor(softmax.maximum, step));
      softmax.sum += shfl_xor(softmax.sum, step);
      UNROLL
      for (int c = 0; c < Config::VEC; c++) {
        columns[c] += shfl_xor(columns[c], step);
      }
    }
  }
};

inline void merge_columns(const Strided<const Config::Part, 3>& parts,
                          const Strided<const float, 3>& lses, Splits splits, unsigned token,
                          unsigned head, int column, int size, int lanes, Config::Result* out,
                          float* lse) {
  const int groups = 32 / lanes;
  Accumulator acc;
  for (int first = 0; first < splits.count; first += groups * BATCH) {
    Vec<Config::Part, Config::VEC> values[BATCH];
    float part_lses[BATCH];
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      const int i = first + j * groups + lane_id() / lanes;
      values[j].load_streaming(parts.at(splits.first + i, token, head) + column,
                               i < splits.count && column < size);
      part_lses[j] = i < splits.count ? lses(splits.first + i, token, head) : minus_infinity();
    }
    float highest = LOWEST_SCORE;
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      highest = fmaxf(highest, part_lses[j]);
    }
    acc.raise_maximum(highest);
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      acc.add(values[j], part_lses[j]);
    }
  }
  acc.reduce_across_groups(lanes);
  if (lane_id() >= lanes || column >= size) {
    return;
  }

  const float sum = acc.softmax.sum;
  const float normaliser = sum == 0.f ? 0.f : 1.f / sum;
  UNROLL
  for (int c = 0; c < Config::VEC; c++) {
    acc.columns[c] *= normaliser;
  }
  Vec<Config::Result, Config::VEC>::store(out + column, acc.columns);
  if (column == 0) {
    *lse = acc.softmax.maximum + fast_log2(sum) * LN_2;
  }
}

// Without `token_splits`, every token has all `count` parts. `listed` may hold how many tokens are
// to be merged, and then which, in the order of `token_splits`.
KERNEL(128)
merge_attention(Strided<const Config::Part, 3> parts, Strided<const float, 3> lses,
                const Splits* token_splits, const int* listed, Strided<Config::Result, 2> out,
                Strided<float, 2> lse, int count, int tokens, int heads, int size, int lanes,
                unsigned warps_per_row) {
  const int start = global_warp_id() % warps_per_row * lanes * Config::VEC;
  const unsigned rows_at_once = gridDim.x * WARPS_PER_BLOCK / warps_per_row;
  unsigned row = global_warp_id() / warps_per_row;
  unsigned index = row / heads;
  pdl_launch_dependents();
  pdl_wait();
  const int end = row >= rows_at_once ? 0 : listed ? listed[0] : tokens;

  NO_UNROLL
  for (; index < end; row += rows_at_once, index = row / heads) {
    const unsigned token = listed ? listed[1 + index] : index;
    const unsigned head = row - index * heads;
    const Splits splits = token_splits ? token_splits[index] : Splits{0, count};
    if (token_splits && splits.count == 1) {
      continue;
    }
    NO_UNROLL
    for (int first = start; first < size; first += warps_per_row * lanes * Config::VEC) {
      const int column = first + lane_id() % lanes * Config::VEC;
      merge_columns(parts, lses, splits, token, head, column, size, lanes, out.at(token, head),
                    lse.at(token, head));
    }
  }
}
