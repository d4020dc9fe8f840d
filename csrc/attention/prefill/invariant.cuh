// A consumer of prefill.cu with `batch_invariant`, whose rows get the very bits of decoding.
//
// The tensor cores give the same sums whichever operand is transposed. So this only has to repeat
// the rest of decode/mainloop.cuh and decode/epilogue.cuh, rounding by rounding: the same tiles of
// 64 keys, the same stretches, and each row's weights added in the same order.
#pragma once
#include "attention/prefill/epilogue.cuh"
#include "attention/prefill/key_tiles.cuh"
#include "attention/stretches.cuh"
#include "common/attention/mainloop.cuh"

// The sum of one row's weights. In decoding, a thread adds keys g and g + 8 of its warp's 16.
// Here a lane stands for the threads with g = 2 * (lane % 4) and the next, of all four warps.
struct WeightSums {
  float of_thread[4][2] = {};

  // `i` is the score's register.
  void add(int i, float weight) { of_thread[i / 8][i % 2] += weight; }

  void rescale(float factor) {
    UNROLL
    for (int i = 0; i < 8; i++) {
      of_thread[i / 2][i % 2] = __fmul_rn(of_thread[i / 2][i % 2], factor);
    }
  }

  float total() const {
    float of_warp[4];
    UNROLL
    for (int warp = 0; warp < 4; warp++) {
      of_warp[warp] = of_thread[warp][0] + of_thread[warp][1];
      of_warp[warp] += shfl_xor(of_warp[warp], 1);
      of_warp[warp] += shfl_xor(of_warp[warp], 2);
    }
    return (of_warp[0] + of_warp[1]) + (of_warp[2] + of_warp[3]);
  }
};

struct InvariantConsumer {
  static constexpr int SUMS = Stretches::SUMS;
  static constexpr bool TOTALS_IN_REGISTERS = SUMS <= 64;

  Mainloop& loop;
  const Work& work;
  const KeyRangeTiles& tiles;
  RowTotal row_totals[2];
  float few_totals[TOTALS_IN_REGISTERS ? SUMS : 1] = {};

  float& total(int i) {
    return TOTALS_IN_REGISTERS ? few_totals[i * TOTALS_IN_REGISTERS] : loop.stretches.word(i);
  }

  void find_scores(Scores& scores, int tile, float scale) {
    loop.pipes.k.consumer_wait();
    loop.fence_landed_tiles();
    loop.start_qk(scores);
    loop.finish_qk<0>(scores, tile + 1 == tiles.count);
    UNROLL
    for (float& score : scores) {
      score = __fmul_rn(score, scale);
      score = Config::SOFTCAP ? __fmul_rn(tanhf(score), loop.softcap * LOG2_E) : score;
    }
    loop.mask(scores, tiles, tile);
  }

  static void weigh(Scores& scores, Accumulators& acc, WeightSums (&sums)[2]) {
    float highest[2] = {scores[0], scores[2]}, factors[2];
    UNROLL
    for (int i = 0; i < 2 * LANE_KEYS; i++) {
      highest[half_of(i)] = fmaxf(highest[half_of(i)], scores[i]);
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      float score = fmaxf(highest[half], shfl_xor(highest[half], 1));
      score = fmaxf(score, shfl_xor(score, 2));
      const float old = acc.softmax[half].maximum;
      factors[half] = acc.softmax[half].rescale_to(score > old + RESCALE_THRESHOLD ? score : old);
      sums[half].rescale(factors[half]);
    }
    acc.rescale(factors);
    UNROLL
    for (int i = 0; i < 2 * LANE_KEYS; i++) {
      scores[i] = acc.softmax[half_of(i)].weight(scores[i]);
      sums[half_of(i)].add(i, scores[i]);
    }
  }

  void add_stretch(int begin, int end, float scale) {
    Accumulators acc;
    WeightSums sums[2];
    NO_UNROLL
    for (int tile = begin; tile < end; tile++) {
      Scores scores;
      Probabilities p;
      find_scores(scores, tile, scale);
      weigh(scores, acc, sums);
      round_to_operand(p, scores);
      loop.pipes.v.consumer_wait();
      loop.fence_landed_tiles();
      loop.start_pv(acc, p, 0b11);
      loop.finish_pv(acc);
    }
    const Fold folds[] = {row_totals[0].add({acc.softmax[0].maximum, sums[0].total()}),
                          row_totals[1].add({acc.softmax[1].maximum, sums[1].total()})};
    UNROLL
    for (int i = 0; i < SUMS; i++) {
      total(i) = folds[half_of(i)](begin || TOTALS_IN_REGISTERS ? total(i) : 0.f, acc.out[i]);
    }
  }

  void run(const Epilogue& epilogue, float score_scale, float value_scale) {
    if (work.tokens * epilogue.heads.per_block <= loop.consumer * 64) {
      if (tiles.count) {
        loop.skip(tiles.count);
      }
      return;
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (const QueryRow r = epilogue.row(work, half); epilogue.sinks.data && r.live) {
        row_totals[half] = RowTotal(to_float(epilogue.sinks(r.head)));
      }
    }
    if (tiles.count) {
      loop.take_queries();
    }
    const float scale = Config::SOFTCAP ? score_scale / loop.softcap : score_scale * LOG2_E;
    const int first_key = shfl(work.first_tile_key(), 0), count = shfl(tiles.count, 0);
    NO_UNROLL
    for (int begin = 0, end; begin < count; begin = end) {
      const int end_key = stretch_end(first_key + begin * Config::TILE_KEYS);
      end = min((end_key - first_key) / Config::TILE_KEYS, count);
      add_stretch(begin, end, scale);
    }
    store(epilogue, value_scale);
  }

  void store(const Epilogue& epilogue, float value_scale) {
    Accumulators acc;
    UNROLL
    for (int i = 0; i < SUMS; i++) {
      acc.out[i] = tiles.count ? total(i) : 0.f;
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      const QueryRow r = epilogue.row(work, half);
      RowTotal& own = row_totals[half];
      own.sum = work.bad ? not_a_number() : own.sum;
      epilogue.store_own_columns(r.live ? epilogue.out.at(r.token, r.head) : nullptr, acc, half,
                                 own.normaliser(value_scale));
      if (r.live && lane_id() % 4 == 0) {
        epilogue.lse(r.token, r.head) = own.log_sum_exp();
      }
    }
  }
};
