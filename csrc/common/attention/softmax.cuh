// One tile's step of the online softmax, in the registers of a consumer.
#pragma once
#include "common/attention/accumulation.cuh"
#include "common/attention/block.cuh"

// A lane has a quarter of each of its two rows. These functions also take a tile's first half.
constexpr int LANE_KEYS = Config::TILE_KEYS / 4;
using Scores = float[2 * LANE_KEYS];
static_assert(LANE_KEYS <= 32, "a mask has a bit for each");

// `score * scale - maximum` is one instruction, and is not exactly 0 at the maximum. Up to this,
// what is left is small, and cancels.
constexpr float MAX_FUSED_SCORE = 0x1p22f;

template <int N>
void multiply_scores(float (&scores)[N], float& scale) {
  UNROLL
  for (int i = 0; i < N; i++) {
    scores[i] = __fmul_rn(scores[i], scale);
  }
  scale = 1.f;
}

// Leaves a positive scale, which keeps the scores' order.
template <int N>
void cap_scores(float (&scores)[N], float& scale, float softcap) {
  if constexpr (Config::SOFTCAP) {
    UNROLL
    for (int i = 0; i < N; i++) {
      scores[i] = tanhf(scores[i] * scale);
    }
    scale = softcap * LOG2_E;
  } else if (!(scale > 0.f)) {
    multiply_scores(scores, scale);
  }
}

// A bit for each of this lane's keys that lies before `key`.
inline unsigned keys_before(int key) {
  const int within = min(max(key, 0), Config::TILE_KEYS);
  const int count = within / 8 * 2 + min(max(within % 8 - lane_id() % 4 * 2, 0), 2);
  return (1ull << count) - 1;
}

template <int N>
void mask_row(float (&scores)[N], int half, unsigned seen) {
  UNROLL
  for (int j = 0; j < N / 2; j++) {
    if (!(seen >> j & 1)) {
      scores[j / 2 * 4 + half * 2 + j % 2] = minus_infinity();
    }
  }
}

// Turns scores into their weights. `factors` correct what was weighted under the old maxima.
template <int N>
void exponentiate(float (&scores)[N], float scale, RowSoftmax& softmax, float (&factors)[2]) {
  float highest[2][2] = {{scores[0], scores[1]}, {scores[2], scores[3]}};
  UNROLL
  for (int i = 4; i < N; i++) {
    highest[half_of(i)][i % 2] = fmaxf(highest[half_of(i)][i % 2], scores[i]);
  }
  bool is_huge = false;
  UNROLL
  for (int half = 0; half < 2; half++) {
    float score = fmaxf(highest[half][0], highest[half][1]);
    score = fmaxf(score, shfl_xor(score, 1));
    score = __fmul_rn(fmaxf(score, shfl_xor(score, 2)), scale);
    const float old = softmax[half].maximum;
    factors[half] = softmax[half].rescale_to(score > old + RESCALE_THRESHOLD ? score : old);
    is_huge |= fabsf(softmax[half].maximum) > MAX_FUSED_SCORE;
  }
  if (ballot(is_huge)) {
    multiply_scores(scores, scale);
  }
  UNROLL
  for (int i = 0; i < N; i++) {
    scores[i] = fast_exp2(fmaf(scores[i], scale, -softmax[half_of(i)].maximum));
    softmax[half_of(i)].sum += scores[i];
  }
}

// An accumulator's layout is that of an A operand, so P stays in its lane's registers.
template <int N>
void round_to_operand(Probabilities& p, const float (&weights)[N]) {
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++) {
    p[i / 4].words[i % 4] = 2 * i < N ? pack<Value>(weights[2 * i % N], weights[2 * i % N + 1]) : 0;
  }
}
