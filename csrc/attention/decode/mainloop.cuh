// The main loop of a consumer warpgroup of decode.cu. For each tile of keys it finds the
// probabilities of its own ROWS rows, by online softmax, and then sums a share of V's columns for
// the rows of all the consumers.
//
// The accumulators are transposed (mma.cuh): of every 8 rows a lane holds two, and of each row two
// keys, or two columns for each block of V.
#pragma once
#include "attention/decode/block.cuh"
#include "common/online_softmax.cuh"

constexpr int LANE_ROWS = Config::ROWS / 4;
constexpr int OWN_V_BLOCKS = ceil_div(Config::V_BLOCKS, Config::CONSUMERS);

using Scores = float[Config::ROWS / 2];

// What a consumer's thread has summed over a stretch. Scores are in powers of two.
struct Accumulators {
  float out[OWN_V_BLOCKS][BLOCK_ROWS / 2] = {};
  OnlineSoftmax<Exponential::BASE_2> softmax[LANE_ROWS];
};

inline int warp_in_warpgroup() { return int(threadIdx.x % 128) / 32; }

// Row i of those that this lane holds, and the register that has one half of it.
inline int lane_row(int i) { return i / 2 * 8 + lane_id() % 4 * 2 + i % 2; }
constexpr int register_of(int i, int half) { return i / 2 * 4 + half * 2 + i % 2; }

// The key, within its tile, of one half of this lane's scores.
inline int lane_key(int half) { return warp_in_warpgroup() * 16 + half * 8 + lane_id() / 4; }

// Reduces x[i], for each of the lane's rows, over the keys of this warp.
template <class Join>
void reduce_over_keys(RowExchange& exchange, float (&x)[LANE_ROWS], Join join) {
  UNROLL
  for (int i = 0; i < LANE_ROWS; i++) {
    UNROLL
    for (int step = 4; step < 32; step *= 2) {
      x[i] = join(x[i], shfl_xor(x[i], step));
    }
    if (lane_id() < 4) {
      exchange.of_warp[warp_in_warpgroup()][i / 2 * 8 + lane_id() * 2 + i % 2] = x[i];
    }
  }
}

inline QueryRow query_row(const Segment& segment, const Heads& heads, const BlockPlace& place,
                          int consumer, int row) {
  return {heads,         place.kv_head,  place.first_head,
          segment.token, segment.tokens, unsigned(consumer * Config::ROWS + row)};
}

struct Mainloop {
  SharedStorage& shared;
  PipelineState<Config::STAGES>& pipe;
  const Scheduler& scheduler;
  const Heads& heads;
  const BlockPlace& place;
  int consumer;
  float softcap;

  // Starts the copies, which `wait_for_queries` ends.
  void load_queries(const Segment& segment, const Strided<const Config::Query, 2>& q) {
    for (int row = int(threadIdx.x % 128) / 8; row < Config::ROWS; row += 16) {
      const QueryRow r = query_row(segment, heads, place, consumer, row);
      const Config::Query* from = q.at(r.live ? r.token : 0, r.live ? r.head : 0);
      copy_row<Config::K_BLOCKS, 16>(shared.q[consumer], row, from,
                                     r.live ? heads.key_size * 2 : 0);
    }
  }

  void wait_for_queries() {
    cp_async_wait_all();
    fence_for_products();
    sync_warpgroups<Config::CONSUMERS>();
  }

  void multiply_qk(Scores& scores) {
    pipe.consumer_wait();
    fence_for_products();
    begin_products(scores);
    UNROLL
    for (int block = 0; block < Config::K_BLOCKS; block++) {
      // A is the keys, and B the queries.
      multiply<Config::Query, false>(scores, shared.kv[pipe.stage], block, shared.q[consumer]);
    }
    finish_products(scores);
    if constexpr (!Config::MLA) {
      pipe.consumer_release();
    }
  }

  void scale_and_cap(Scores& scores, float scale) const {
    UNROLL
    for (int i = 0; i < Config::ROWS / 2; i++) {
      scores[i] = __fmul_rn(scores[i], scale);
    }
    if (softcap > 0.f) {
      UNROLL
      for (int i = 0; i < Config::ROWS / 2; i++) {
        scores[i] = __fmul_rn(tanhf(scores[i]), softcap * LOG2_E);
      }
    }
  }

  bool needs_mask(const Segment& segment, int first_key) const {
    const int seen_by_all =
        min(segment.key_end, scheduler.causal ? segment.position + 1 : segment.key_end);
    return first_key + TILE_KEYS > seen_by_all ||
           first_key < scheduler.first_visible_key(segment.position + segment.tokens - 1);
  }

  // The rows that see a key are consecutive, so one comparison masks a score.
  void apply_mask(Scores& scores, const Segment& segment, int first_key) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int key = first_key + lane_key(half);
      const int ahead = key - segment.position;
      const int first_token = scheduler.causal ? max(ahead, 0) : 0;
      const int end_token =
          scheduler.window < 0 ? segment.tokens : min(ahead + scheduler.window + 1, segment.tokens);
      const bool is_seen = key < segment.key_end && end_token > first_token;
      const unsigned seeing_rows = is_seen ? (end_token - first_token) * heads.per_block : 0;
      const unsigned offset = consumer * Config::ROWS - unsigned(first_token) * heads.per_block;
      UNROLL
      for (int i = 0; i < LANE_ROWS; i++) {
        if (offset + lane_row(i) >= seeing_rows) {
          scores[register_of(i, half)] = minus_infinity();
        }
      }
    }
  }

  // Returns whether any row of the block moved its maximum, and then fills `rescale_factors`.
  bool update_maxima(Accumulators& acc, const Scores& scores) {
    float highest[LANE_ROWS];
    bool passed = false;
    UNROLL
    for (int i = 0; i < LANE_ROWS; i++) {
      highest[i] = fmaxf(scores[register_of(i, 0)], scores[register_of(i, 1)]);
      passed |= highest[i] > acc.softmax[i].maximum + RESCALE_THRESHOLD;
    }
    // This barrier also tells that every warp is done with the last tile's probabilities.
    const bool moved = sync_warpgroups_or<Config::CONSUMERS>(passed);
    if (moved) {
      RowExchange& exchange = shared.exchange[consumer];
      reduce_over_keys(exchange, highest, [](float a, float b) { return fmaxf(a, b); });
      sync_warpgroups<Config::CONSUMERS>();
      UNROLL
      for (int i = 0; i < LANE_ROWS; i++) {
        UNROLL
        for (int warp = 0; warp < 4; warp++) {
          highest[i] = fmaxf(highest[i], exchange.of_warp[warp][lane_row(i)]);
        }
        const float old = acc.softmax[i].maximum;
        const float factor =
            acc.softmax[i].rescale_to(highest[i] > old + RESCALE_THRESHOLD ? highest[i] : old);
        if (threadIdx.x % 128 < 4) {
          shared.rescale_factors[consumer * Config::ROWS + lane_row(i)] = factor;
        }
      }
    }
    return moved;
  }

  void store_probabilities(Accumulators& acc, const Scores& scores) {
    UNROLL
    for (int i = 0; i < LANE_ROWS; i++) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const float p = acc.softmax[i].add(scores[register_of(i, half)]);
        *(Probability*)shared.p.at(consumer * Config::ROWS + lane_row(i), lane_key(half) * 2) =
            from_float<Probability>(p);
      }
    }
  }

  void rescale_output(Accumulators& acc) const {
    UNROLL
    for (int i = 0; i < BLOCK_ROWS / 4; i++) {
      UNROLL
      for (int j = 0; j < OWN_V_BLOCKS * 2; j++) {
        acc.out[j / 2][register_of(i, j % 2)] *= shared.rescale_factors[lane_row(i)];
      }
    }
  }

  void multiply_pv(Accumulators& acc) {
    begin_products(acc.out);
    UNROLL
    for (int j = 0; j < OWN_V_BLOCKS; j++) {
      // With an odd number of blocks, the second consumer repeats the last and stores nothing.
      const int own = j * Config::CONSUMERS + consumer;
      const int block = Config::V_BLOCKS % Config::CONSUMERS ? min(own, Config::V_BLOCKS - 1) : own;
      // A is the values, and B the probabilities, which the softmax stored to shared memory.
      multiply<Probability, true>(acc.out[j], shared.kv[pipe.stage], block, &shared.p);
    }
    finish_products(acc.out);
    pipe.consumer_release();
  }

  void run(Accumulators& acc, const Segment& segment, const Stretch& stretch, float score_scale) {
    const float scale = softcap > 0.f ? score_scale / softcap : score_scale * LOG2_E;
    for (int first_key = stretch.key_begin; first_key < stretch.key_end; first_key += TILE_KEYS) {
      Scores scores = {};
      multiply_qk(scores);
      scale_and_cap(scores, scale);
      if (needs_mask(segment, first_key)) {
        apply_mask(scores, segment, first_key);
      }
      const bool moved = update_maxima(acc, scores);
      store_probabilities(acc, scores);

      // V has landed, and every consumer has stored its probabilities.
      if constexpr (!Config::MLA) {
        pipe.consumer_wait();
      }
      fence_for_products();
      sync_warpgroups<Config::CONSUMERS>();
      if (moved) {
        rescale_output(acc);
      }
      multiply_pv(acc);
    }
  }
};
