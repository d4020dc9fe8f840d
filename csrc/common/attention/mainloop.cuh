// The main loop of paged prefill and of block-sparse attention: S = Q K^T, online softmax, and O +=
// P V, with P in registers. While one consumer is in its softmax, the others have the tensor cores.
// With only two, a tile's softmax also overlaps the same consumer's P V of the last tile, as in
// FlashAttention-3.
//
// It does not know which keys a tile holds. The producer fills the pipelines, and a scheduler's
// `Tiles`, such as key_tiles.cuh, gives `count`, `needs_mask(tile)`, `visible_keys(tile, row)` with
// a bit for each of a lane's keys, `live_halves(tile)` with one for each half of V to multiply, and
// `starts_short()` if the first tile's second half holds no key.
#pragma once
#include "common/attention/softmax.cuh"
#include "common/attention/stretches.cuh"

// 16 values of k, in a descriptor's units: 32 bytes along a row, or 16 rows.
constexpr int ALONG_ROW = 2;
constexpr int DOWN_ROWS = 128;

struct Mainloop {
  SharedStorage& shared;
  Pipes& pipes;
  int consumer;
  float softcap;
  Stretches stretches;
  Fragment q[const_max(Q_REGISTER_BLOCKS * 4, 1)];

  int row_group() const { return Config::MLA ? 0 : consumer; }

  // wgmma does not see what the producer's threads have written until this fence.
  static void fence_landed_tiles() { fence_async_proxy(); }

  void take_queries() {
    pipes.q.consumer_wait();
    int row = int(threadIdx.x % 128) / 32 * 16 + lane_id() % 16;
    fence_operand(row);  // or the addresses would be kept from item to item, and one spilled
    UNROLL
    for (int k = 0; k < Q_REGISTER_BLOCKS * 4; k++) {
      ldmatrix<4, false>(q[k].words,
                         shared.q[row_group()][k / 4].at(row, k % 4 * 32 + lane_id() / 16 * 16));
    }
    if constexpr (Q_REGISTER_BLOCKS == Config::K_BLOCKS) {
      pipes.q.consumer_release();
    } else {
      fence_async_proxy();
    }
  }

  template <int N>
  void start_qk(float (&scores)[N]) {
    const unsigned queries = wgmma_descriptor(shared.q[row_group()]);
    const unsigned keys = wgmma_descriptor(shared.k[pipes.k.stage]);
    fence_operand(scores);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < Config::K_BLOCKS * 4; k++) {
      const unsigned a = queries + k / 4 * SwizzledTile<64>::DESCRIPTOR_STRIDE + k % 4 * ALONG_ROW;
      const unsigned b = keys + k / 4 * KeyTile::DESCRIPTOR_STRIDE + k % 4 * ALONG_ROW;
      if (k < Q_REGISTER_BLOCKS * 4) {
        // A is the queries, and B the keys.
        wgmma_from_registers<Config::Query, false>(scores, q[k].words, b, k > 0);
      } else {
        // A is the queries, and B the keys.
        wgmma<Config::Query>(scores, a, b, k > 0);
      }
    }
    wgmma_commit();
  }

  // LATER products may still be running.
  template <int LATER, int N>
  void finish_qk(float (&scores)[N], bool is_last) {
    wgmma_wait<LATER>();
    fence_operand(scores);
    if constexpr (!Config::MLA) {
      pipes.k.consumer_release();
    }
    if (Q_REGISTER_BLOCKS < Config::K_BLOCKS && is_last) {
      pipes.q.consumer_release();
    }
  }

  void start_pv(Accumulators& acc, const Probabilities& p, unsigned live_halves) {
    const KeyTile* tiles = Config::MLA ? shared.k[pipes.k.stage] + first_value_block(consumer)
                                       : shared.values(pipes.v.stage);
    // V has a row for each key, and spans several tiles. Bits 16 and up give their distance.
    const unsigned values = wgmma_descriptor(tiles) + (KeyTile::DESCRIPTOR_STRIDE << 16);
    fence_operand(acc.out);
    wgmma_fence();
    constexpr int STEPS = Config::TILE_KEYS / 16;
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (live_halves >> half & 1) {
        UNROLL
        for (int k = half * STEPS / 2; k < (half + 1) * STEPS / 2; k++) {
          // A is the probabilities, as the softmax left them, and B the values.
          wgmma_from_registers<Value, true>(acc.out, p[k].words, values + k * DOWN_ROWS);
        }
      }
    }
    wgmma_commit();
  }

  void finish_pv(Accumulators& acc) {
    wgmma_wait<0>();
    fence_operand(acc.out);
    if constexpr (Config::MLA) {
      pipes.k.consumer_release();
    } else {
      pipes.v.consumer_release();
    }
  }

  template <int N, class Tiles>
  void mask(float (&scores)[N], const Tiles& tiles, int tile) const {
    if (tiles.needs_mask(tile)) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        mask_row(scores, half, tiles.visible_keys(tile, row_group() * 64 + lane_row(half)));
      }
    }
  }

  template <int N, class Tiles>
  void softmax_step(float (&scores)[N], Accumulators& acc, float (&factors)[2], const Tiles& tiles,
                    int tile, float scale) const {
    cap_scores(scores, scale, softcap);
    mask(scores, tiles, tile);
    exponentiate(scores, scale, acc.softmax, factors);
  }

  template <int KEYS, class Tiles>
  void weigh_first_tile(Probabilities& p, Accumulators& acc, const Tiles& tiles, float scale) {
    float scores[KEYS / 2], factors[2];
    start_qk(scores);
    finish_qk<0>(scores, tiles.count == 1);
    softmax_step(scores, acc, factors, tiles, 0, scale);
    round_to_operand(p, scores);
  }

  template <class Tiles>
  void run_overlapped(Accumulators& acc, const Tiles& tiles, float scale) {
    constexpr int SHORT_KEYS = Config::TILE_KEYS == 128 ? 64 : Config::TILE_KEYS;
    Scores scores;
    Probabilities p;
    float factors[2];
    take_queries();
    pipes.k.consumer_wait();
    fence_landed_tiles();
    if (SHORT_KEYS < Config::TILE_KEYS && tiles.starts_short()) {
      weigh_first_tile<SHORT_KEYS>(p, acc, tiles, scale);
    } else {
      weigh_first_tile<Config::TILE_KEYS>(p, acc, tiles, scale);
    }

    NO_UNROLL
    for (int tile = 1; tile < tiles.count; tile++) {
      pipes.k.consumer_wait();
      pipes.v.consumer_wait();
      fence_landed_tiles();
      const unsigned live_halves = tiles.live_halves(tile - 1);
      start_qk(scores);
      start_pv(acc, p, live_halves);
      finish_qk<1>(scores, tile + 1 == tiles.count);
      softmax_step(scores, acc, factors, tiles, tile, scale);
      finish_pv(acc);
      round_to_operand(p, scores);
      acc.rescale(factors);
      stretches.before_tile(acc, tile);
    }

    pipes.v.consumer_wait();
    fence_landed_tiles();
    start_pv(acc, p, tiles.live_halves(tiles.count - 1));
    finish_pv(acc);
  }

  // With MLA, the first consumer finds them for both.
  template <class Tiles>
  void find_probabilities(Probabilities& p, Accumulators& acc, float (&factors)[2],
                          const Tiles& tiles, int tile, float scale) {
    if (Config::MLA && consumer) {
      shared.handover().take(pipes.v, p, acc.softmax, factors);
      return;
    }
    Scores scores;
    start_qk(scores);
    finish_qk<0>(scores, tile + 1 == tiles.count);
    softmax_step(scores, acc, factors, tiles, tile, scale);
    round_to_operand(p, scores);
    if constexpr (Config::MLA) {
      shared.handover().give(pipes.v, p, acc.softmax);
    }
  }

  // Where a second tile has no room: in the registers of three consumers, or in MLA's two stages.
  template <class Tiles>
  void run_serial(Accumulators& acc, const Tiles& tiles, float scale) {
    if (!Config::MLA || consumer == 0) {
      take_queries();
    }
    NO_UNROLL
    for (int tile = 0; tile < tiles.count; tile++) {
      Probabilities p;
      float factors[2];
      pipes.k.consumer_wait();
      fence_landed_tiles();
      find_probabilities(p, acc, factors, tiles, tile, scale);
      acc.rescale(factors);
      stretches.before_tile(acc, tile);
      if constexpr (!Config::MLA) {
        pipes.v.consumer_wait();
        fence_landed_tiles();
      }
      start_pv(acc, p, tiles.live_halves(tile));
      finish_pv(acc);
    }
  }

  // A consumer without a live row only gives the stages back, which spares the tensor cores.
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
    const float scale = Config::SOFTCAP ? score_scale / softcap : score_scale * LOG2_E;
    if (!tiles.count) {
      return;
    }
    if (!Config::MLA && rows <= consumer * 64) {
      skip(tiles.count);
      return;
    }
    if constexpr (Config::MLA || Config::CONSUMERS > 2) {
      run_serial(acc, tiles, scale);
    } else {
      run_overlapped(acc, tiles, scale);
    }
    stretches.finish(acc, tiles.count);
  }
};
