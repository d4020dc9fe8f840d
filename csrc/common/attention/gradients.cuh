// The main loop of attention's backward (backward_block.cuh). For each 64 x 64 that is seen:
//
//   P = exp(Q K^T * scale - lse)        dS = P * (dO V^T - delta)
//   dQ = scale * dS K                   dK = scale * dS^T Q        dV = P^T dO
//
// The pass that owns the keys works on the transposes. So in both, the own operand 0 meets the
// streamed operand 0 in the scores, and the two operands 1 give dP.
#pragma once
#include "common/attention/backward_block.cuh"

// 16 values of k, in a descriptor's units: 32 bytes along a row, or 16 rows.
constexpr int ALONG_ROW = 2;
constexpr int DOWN_ROWS = 128;

// A lane has two rows of its consumer's 64, in the layout of common/ptx_mma.cuh.
using Scores = float[HALF / 2];
using Fragments = unsigned[HALF / 16][4];

inline int lane_row(int half) {
  return int(threadIdx.x % 128) / 32 * 16 + lane_id() / 4 + half * 8;
}
inline int lane_column(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// An accumulator's layout is that of an A operand, so the weights stay in their lane's registers.
inline void round_to_operand(Fragments& fragments, const Scores& weights) {
  UNROLL
  for (int i = 0; i < HALF / 4; i++) {
    fragments[i / 4][i % 4] = pack<Config::Value>(weights[2 * i], weights[2 * i + 1]);
  }
}

// The gradients of the own operands that a consumer sums. Only the keys' pass has a second.
template <bool FIRST, bool SECOND>
struct Gradients {
  static constexpr bool HAS_FIRST = FIRST, HAS_SECOND = SECOND;
  float first[FIRST ? Config::K_BLOCKS * 32 : 1] = {};
  float second[SECOND ? Config::V_BLOCKS * 32 : 1] = {};
};

// A query sees a key that lies from `nearest` to `farthest` before it.
struct Reach {
  int nearest, farthest;
};

struct Consumer {
  SharedStorage& shared;
  Pipes& pipes;
  const Reach& reach;
  int own_half;
  int first_line;  // of that half
  float scale;     // of the scores
  float softcap;
  Vec<float, 2> row_statistics[2];
  unsigned own[OWN_IN_REGISTERS ? 2 : 1][OWN_IN_REGISTERS ? Config::K_BLOCKS * 4 : 1][4];

  // In the queries' pass, before `take_own`.
  void load_statistics(const Strided<const float, 3>& statistics, int z, int head, int end) {
    UNROLL
    for (int half = 0; half < 2 && !Config::OWNS_KEYS; half++) {
      const int row = first_line + lane_row(half);
      row_statistics[half].load_streaming(statistics.at(z, head, row), row < end);
    }
  }

  void take_own() {
    pipes.own.consumer_wait();
    if constexpr (OWN_IN_REGISTERS) {
      const int row = int(threadIdx.x % 128) / 32 * 16 + lane_id() % 16;
      UNROLL
      for (int i = 0; i < 2 * Config::K_BLOCKS * 4; i++) {
        const int k = i / 2;
        Tile& tile = shared.own[0][own_half][i % 2][k / 4];
        ldmatrix<4, false>(own[i % 2][k], tile.at(row, k % 4 * 32 + lane_id() / 16 * 16));
      }
      pipes.own.consumer_release();
    }
  }

  void release_own() {
    if constexpr (!OWN_IN_REGISTERS) {
      pipes.own.consumer_release();
    }
  }

  // Of own and streamed operand WHICH.
  template <int WHICH>
  void start_scores(Scores& scores) {
    const unsigned a = wgmma_descriptor(shared.own[pipes.own.stage][own_half][WHICH]);
    const unsigned b = wgmma_descriptor(shared.streamed[pipes.streamed.stage][WHICH]);
    fence_operand(scores);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < blocks_of(WHICH) * 4; k++) {
      const unsigned step = k / 4 * Tile::DESCRIPTOR_STRIDE + k % 4 * ALONG_ROW;
      // A is the own side, and B the streamed.
      if constexpr (OWN_IN_REGISTERS) {
        wgmma_from_registers<Config::Value, false>(
            scores, own[WHICH * OWN_IN_REGISTERS][k * OWN_IN_REGISTERS], b + step, k > 0);
      } else {
        wgmma<Config::Value>(scores, a + step, b + step, k > 0);
      }
    }
    wgmma_commit();
  }

  // gradient += the weights, P or dS, times streamed operand `which`.
  template <int SUMS>
  void start_gradient(float (&gradient)[SUMS], Fragments& fragments, int which) {
    // The operand has a row for each k, and spans several tiles. Bits 16 and up give their
    // distance.
    const unsigned b = wgmma_descriptor(shared.streamed[pipes.streamed.stage][which]) +
                       (Tile::DESCRIPTOR_STRIDE << 16);
    fence_operand(gradient);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < HALF / 16; k++) {
      // A is P or dS, as the scores left them, and B the streamed side.
      wgmma_from_registers<Config::Value, true>(gradient, fragments[k], b + k * DOWN_ROWS);
    }
    wgmma_commit();
  }

  // The lse or the delta of score i's query.
  float statistic(int which, int i) const {
    if constexpr (Config::OWNS_KEYS) {
      const float2 pair =
          *(const float2*)&shared.statistics[pipes.streamed.stage][which][lane_column(i & ~1)];
      return i % 2 ? pair.y : pair.x;
    }
    return row_statistics[i / 2 % 2][which];
  }

  // Zeroes what is out of reach, and the streamed lines from `streamed_end` on.
  void mask(Scores& x, int streamed_line, int streamed_end) const {
    const int distance =
        Config::OWNS_KEYS ? streamed_line - first_line : first_line - streamed_line;
    const int lines = streamed_end - streamed_line;
    if (lines >= HALF && distance - (HALF - 1) >= reach.nearest &&
        distance + (HALF - 1) <= reach.farthest) {
      return;
    }
    const unsigned past_nearest = unsigned(distance) - reach.nearest;
    const unsigned width = unsigned(reach.farthest) - reach.nearest;
    UNROLL
    for (int i = 0; i < HALF / 2; i++) {
      const int right = lane_column(i) - lane_row(i / 2 % 2);
      const bool is_reached = past_nearest + (Config::OWNS_KEYS ? right : -right) <= width;
      x[i] = is_reached && lane_column(i) < lines ? x[i] : 0.f;
    }
  }

  // With a softcap, `dp` is needed at once. It becomes (dP - delta) times the cap's slope.
  template <bool WITH_DP>
  void find_probabilities(Scores& p, Scores& dp) const {
    UNROLL
    for (int i = 0; i < HALF / 2; i++) {
      if constexpr (Config::SOFTCAP) {
        const float capped = tanhf(p[i] * (scale / softcap));
        p[i] = fast_exp2(fmaf(capped, softcap * LOG2_E, -statistic(0, i)));
        dp[i] = WITH_DP ? (dp[i] - statistic(1, i)) * (1.f - capped * capped) : 0.f;
      } else {
        p[i] = fast_exp2(fmaf(p[i], scale * LOG2_E, -statistic(0, i)));
      }
    }
  }

  // Leaves P in `p`, and with WITH_DP, dS in `dp`.
  template <bool WITH_DP>
  void find_weights(Scores& p, Scores& dp, int streamed_line, int streamed_end) {
    constexpr bool DP_COMES_LATER = WITH_DP && !Config::SOFTCAP;
    start_scores<0>(p);
    if constexpr (WITH_DP) {
      start_scores<1>(dp);
    }
    wgmma_wait<DP_COMES_LATER>();
    fence_operand(p);
    if constexpr (WITH_DP && !DP_COMES_LATER) {
      fence_operand(dp);
    }
    find_probabilities<WITH_DP>(p, dp);
    mask(p, streamed_line, streamed_end);
    if constexpr (DP_COMES_LATER) {
      wgmma_wait<0>();
      fence_operand(dp);
    }
    UNROLL
    for (int i = 0; i < HALF / 2 && WITH_DP; i++) {
      dp[i] = p[i] * (DP_COMES_LATER ? dp[i] - statistic(1, i) : dp[i]);
    }
  }

  template <class Sums>
  void multiply(Sums& sums, int streamed_line, int streamed_end) {
    Scores p, ds;
    Fragments p_fragments, ds_fragments;
    find_weights<Sums::HAS_FIRST>(p, ds, streamed_line, streamed_end);
    if constexpr (Sums::HAS_SECOND) {
      round_to_operand(p_fragments, p);
      start_gradient(sums.second, p_fragments, 1);
    }
    if constexpr (Sums::HAS_FIRST) {
      round_to_operand(ds_fragments, ds);
      start_gradient(sums.first, ds_fragments, 0);
    }
    wgmma_wait<0>();
    if constexpr (Sums::HAS_FIRST) {
      fence_operand(sums.first);
    }
    if constexpr (Sums::HAS_SECOND) {
      fence_operand(sums.second);
    }
  }

  // Takes this many streamed halves. It calls `prepare(first line)` before each that it sees.
  template <class Sums, class Prepare>
  void run(Sums& sums, int halves, const int& streamed_end, Prepare prepare) {
    NO_UNROLL
    for (int i = 0; i < halves; i++) {
      pipes.streamed.consumer_wait();
      const Half half = shared.halves[pipes.streamed.stage];
      if (shfl(half.seen_by, 0) >> own_half & 1) {
        const int line = shfl(half.line, 0);
        prepare(line);
        multiply(sums, line, streamed_end);
      }
      pipes.streamed.consumer_release();
    }
  }
};
