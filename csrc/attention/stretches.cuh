// Decoding sums a row's keys a stretch at a time, and then folds the stretches together from left
// to right. The stretches start at fixed keys, and every kernel that includes this file folds them
// with the same arithmetic. So with `batch_invariant` no bit depends on which block took which.
#pragma once
#include "common/attention/accumulation.cuh"
#include "common/online_softmax.cuh"
#include "common/warp.cuh"

// With INVARIANT they are short enough to share out one request of 2,048 keys. They then grow, 16
// to each doubling of the position, so that a long request has few. attention/tiles.py counts them.
constexpr int MIN_STRETCH_BITS = Config::INVARIANT ? 8 : Config::MAX_STRETCH_BITS;
constexpr int DOUBLING_BITS = 4;

inline int stretch_bits(int key) {
  return min(max(31 - __clz(key) - DOUBLING_BITS, MIN_STRETCH_BITS), Config::MAX_STRETCH_BITS);
}

inline int stretch_number(int key) {
  return (stretch_bits(key) - MIN_STRETCH_BITS << DOUBLING_BITS) + (key >> stretch_bits(key));
}

// Where the stretch that holds `key` ends.
inline int stretch_end(int key) { return (key >> stretch_bits(key)) + 1 << stretch_bits(key); }

// One row's softmax over one stretch, and what multiplies its values. Scores are in powers of two.
struct alignas(16) StretchSoftmax {
  float maximum, sum, value_scale;
};

// How one more stretch joins a row's total.
struct Fold {
  float of_total, of_stretch;

  float operator()(float total, float stretch) const {
    return fmaf(stretch, of_stretch, __fmul_rn(total, of_total));
  }
};

// A row's softmax over its sink, and the stretches so far.
struct RowTotal {
  float maximum = LOWEST_SCORE;
  float sum = 0.f;

  RowTotal() = default;

  explicit RowTotal(float sink) {
    const float score = __fmul_rn(sink, LOG2_E);
    maximum = fmaxf(score, LOWEST_SCORE);
    sum = fast_exp2(score - maximum);
  }

  Fold add(const StretchSoftmax& stretch) {
    const float highest = fmaxf(maximum, stretch.maximum);
    const Fold fold = {fast_exp2(maximum - highest), fast_exp2(stretch.maximum - highest)};
    maximum = highest;
    sum = fold(sum, stretch.sum);
    return fold;
  }

  float normaliser(float value_scale) const { return sum == 0.f ? 0.f : value_scale / sum; }
  float log_sum_exp() const { return fmaf(fast_log2(sum), LN_2, __fmul_rn(maximum, LN_2)); }
};
