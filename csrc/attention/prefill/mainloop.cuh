// The main loop of a consumer warpgroup of prefill.cu: S = Q K^T, online softmax, and O += P V,
// with P in registers. As in FlashAttention-3, a tile's softmax runs while the tensor cores take
// the last tile's P V, and the consumers take turns at starting their products (ping-pong).
//
// It does not know which keys a tile holds. The producer fills the pipelines, and a scheduler's
// `Tiles`, such as key_tiles.cuh, gives `count`, `needs_mask(tile)` and `visible_keys(tile, row)`.
//
// Macros: those of softmax.cuh.
#pragma once
#include "attention/prefill/softmax.cuh"
#include "attention/prefill/stretches.cuh"

// 16 values of k, in a descriptor's units: 32 bytes along a row, or 16 rows.
constexpr int ALONG_ROW = 2;
constexpr int DOWN_ROWS = 128;

struct Mainloop {
  SharedStorage& shared;
  Pipes& pipes;
  int consumer;
  float softcap;
  Stretches stretches;
  int turn_phase = consumer == 0;  // the first turn needs no arrival
  Fragment q[TUNE_Q_REGISTERS ? K_BLOCKS * 4 : 1];

  int row_group() const { return MLA ? 0 : consumer; }

  void wait_for_turn() {
    shared.turns[consumer].wait(turn_phase);
    turn_phase ^= 1;
  }

  void pass_turn() {
    if (lane_id() == 0) {
      shared.turns[consumer + 1 < CONSUMERS ? consumer + 1 : 0].arrive();
    }
    __syncwarp();
  }

  // wgmma does not see what cp.async has written until this fence.
  template <int STAGE_COUNT>
  static void wait_for_operand(PipelineState<STAGE_COUNT>& pipe) {
    pipe.consumer_wait();
    if constexpr (TUNE_FENCE) {
      fence_async_proxy();
    }
  }

  void take_queries() {
    wait_for_operand(pipes.q);
    if constexpr (TUNE_Q_REGISTERS) {
      const int row = int(threadIdx.x % 128) / 32 * 16 + lane_id() % 16;
      UNROLL
      for (int k = 0; k < K_BLOCKS * 4; k++) {
        ldmatrix<4, false>(q[k].words,
                           shared.q[row_group()][k / 4].at(row, k % 4 * 32 + lane_id() / 16 * 16));
      }
      pipes.q.consumer_release();
    }
  }

  void start_qk(Scores& scores) {
    const unsigned queries = wgmma_descriptor(shared.q[row_group()]);
    const unsigned keys = wgmma_descriptor(shared.k[pipes.k.stage]);
    fence_operand(scores);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < K_BLOCKS * 4; k++) {
      const unsigned a = queries + k / 4 * SwizzledTile<64>::DESCRIPTOR_STRIDE + k % 4 * ALONG_ROW;
      const unsigned b = keys + k / 4 * KeyTile::DESCRIPTOR_STRIDE + k % 4 * ALONG_ROW;
      if constexpr (TUNE_Q_REGISTERS) {
        wgmma_from_registers<Query, false>(scores, q[k].words, b, k > 0);
      } else {
        wgmma<Query>(scores, a, b, k > 0);
      }
    }
    wgmma_commit();
  }

  // LATER products may still be running.
  template <int LATER>
  void finish_qk(Scores& scores, bool is_last) {
    wgmma_wait<LATER>();
    fence_operand(scores);
    if constexpr (!MLA) {
      pipes.k.consumer_release();
    }
    if (!TUNE_Q_REGISTERS && is_last) {
      pipes.q.consumer_release();
    }
  }

  template <class Values>
  const KeyTile* value_tiles(const Values& stages) const {
    if constexpr (MLA) {
      return shared.k[pipes.k.stage] + first_value_block(consumer);
    } else {
      return stages[pipes.v.stage];
    }
  }

  void start_pv(Accumulators& acc, const Probabilities& p) {
    // V has a row for each key, and spans several tiles. Bits 16 and up give their distance.
    const unsigned values =
        wgmma_descriptor(value_tiles(shared.v)) + (KeyTile::DESCRIPTOR_STRIDE << 16);
    fence_operand(acc.out);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < TILE_KEYS / 16; k++) {
      wgmma_from_registers<Value, true>(acc.out, p[k].words, values + k * DOWN_ROWS);
    }
    wgmma_commit();
  }

  void finish_pv(Accumulators& acc) {
    wgmma_wait<0>();
    fence_operand(acc.out);
    if constexpr (MLA) {
      pipes.k.consumer_release();
    } else {
      pipes.v.consumer_release();
    }
  }

  template <class Tiles>
  void softmax_step(Scores& scores, Accumulators& acc, float (&factors)[2], const Tiles& tiles,
                    int tile, float scale) const {
    cap_scores(scores, scale, softcap);
    if (tiles.needs_mask(tile)) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        mask_row(scores, half, tiles.visible_keys(tile, row_group() * 64 + lane_row(half)));
      }
    }
    exponentiate(scores, scale, acc.softmax, factors);
  }

  template <class Tiles>
  void run_overlapped(Accumulators& acc, const Tiles& tiles, float scale, bool take_turns) {
    Scores scores;
    Probabilities p;
    float factors[2];
    take_queries();
    wait_for_operand(pipes.k);
    start_qk(scores);
    finish_qk<0>(scores, tiles.count == 1);
    softmax_step(scores, acc, factors, tiles, 0, scale);
    round_to_operand(p, scores);
    if (TUNE_EARLY && tiles.count > 1) {
      wait_for_operand(pipes.k);
    }

    NO_UNROLL
    for (int tile = 1; tile < tiles.count; tile++) {
      if (!TUNE_EARLY) wait_for_operand(pipes.k);
      if (take_turns) {
        wait_for_turn();
      }
      start_qk(scores);
      wait_for_operand(pipes.v);
      start_pv(acc, p);
      if (take_turns) {
        pass_turn();
      }
      finish_qk<1>(scores, tile + 1 == tiles.count);
      softmax_step(scores, acc, factors, tiles, tile, scale);
      // This wait also keeps the assembler from moving the next ahead of the exponentials.
      fence_operand(scores);
      if (TUNE_EARLY && tile + 1 < tiles.count) {
        wait_for_operand(pipes.k);
      }
      finish_pv(acc);
      round_to_operand(p, scores);
      acc.rescale(factors);
      stretches.before_tile(acc, tile);
    }

    wait_for_operand(pipes.v);
    start_pv(acc, p);
    finish_pv(acc);
  }

  template <class Passed>
  void hand_over(Passed& handover, const Probabilities& p, const RowSoftmax& softmax) {
    const int thread = threadIdx.x % 128;
    pipes.v.producer_acquire();
    UNROLL
    for (int k = 0; k < TILE_KEYS / 16; k++) {
      handover.probabilities[k][thread] = p[k];
    }
    handover.softmax[thread][0] = softmax[0];
    handover.softmax[thread][1] = softmax[1];
    pipes.v.full().arrive();
    pipes.v.advance();
  }

  template <class Passed>
  void take_over(const Passed& handover, Probabilities& p, RowSoftmax& softmax,
                 float (&factors)[2]) {
    const int thread = threadIdx.x % 128;
    pipes.v.consumer_wait();
    UNROLL
    for (int k = 0; k < TILE_KEYS / 16; k++) {
      p[k] = handover.probabilities[k][thread];
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      factors[half] = softmax[half].rescale_to(handover.softmax[thread][half].maximum);
      softmax[half] = handover.softmax[thread][half];
    }
    pipes.v.consumer_release();
  }

  // A stage is in use from its Q K^T to its P V, and only two fit, so a consumer takes its steps
  // one after another. Only the first finds the probabilities.
  template <class Tiles>
  void run_serial(Accumulators& acc, const Tiles& tiles, float scale) {
    if (!MLA || consumer == 0) {
      take_queries();
    }
    NO_UNROLL
    for (int tile = 0; tile < tiles.count; tile++) {
      Probabilities p;
      float factors[2];
      wait_for_operand(pipes.k);
      if (!MLA || consumer == 0) {
        Scores scores;
        start_qk(scores);
        finish_qk<0>(scores, tile + 1 == tiles.count);
        softmax_step(scores, acc, factors, tiles, tile, scale);
        round_to_operand(p, scores);
#if MLA
        hand_over(shared.v, p, acc.softmax);
      } else {
        take_over(shared.v, p, acc.softmax, factors);
#endif
      }
      acc.rescale(factors);
      stretches.before_tile(acc, tile);
      if constexpr (!MLA) {
        wait_for_operand(pipes.v);
      }
      start_pv(acc, p);
      finish_pv(acc);
    }
  }

  // A consumer without a live row only gives the stages back, and leaves the tensor cores to
  // others.
  void skip(int tiles) {
    pipes.q.consumer_wait();
    pipes.q.consumer_release();
    NO_UNROLL
    for (int tile = 0; tile <= tiles; tile++) {
      if (tile < tiles) {
        pipes.k.consumer_wait();
        pipes.k.consumer_release();
      }
      if (tile > 0) {
        pipes.v.consumer_wait();
        pipes.v.consumer_release();
      }
    }
  }

  // `rows` is how many of the query tile's are in use.
  template <class Tiles>
  void run(Accumulators& acc, const Tiles& tiles, int rows, float score_scale) {
    const float scale = SOFTCAP ? score_scale / softcap : score_scale * LOG2_E;
    if (!tiles.count) {
      return;
    }
    if (!MLA && rows <= consumer * 64) {
      skip(tiles.count);
      return;
    }
    if constexpr (MLA || !TUNE_OVERLAP) {
      run_serial(acc, tiles, scale);
    } else {
      run_overlapped(acc, tiles, scale, TUNE_PINGPONG && rows > (CONSUMERS - 1) * 64);
    }
    stretches.finish(acc, tiles.count);
  }
};
