// What both forms of the backward share: how a block takes the tiles of list_tiles.cu, keeps the
// documents apart, and stores its gradients.
#pragma once
#include "attention/prefill/work.cuh"
#include "common/attention/accumulation.cuh"
#include "common/attention/gradients.cuh"
#include "common/store_rows.cuh"

// As `OwnHeads` in attention/varlen/backward.py.
struct OwnHeads {
  int count;
  int streamed;      // heads that pass by each
  int per_key_head;  // own heads that have the same keys

  int operand_head(int head) const { return Config::OWNS_KEYS ? head / per_key_head : head; }
  int streamed_head(int head, int i) const {
    return Config::OWNS_KEYS ? head * streamed + i : head / per_key_head;
  }
};

struct Producer : Loader {
  const Reach& reach;
  const OwnHeads& heads;
  WorkQueue* queue;
  int next;  // item

  Half half_at(const TileWork& tile, int line) const {
    Half half = {line, 0};
    UNROLL
    for (int own = 0; own < OWN_HALVES; own++) {
      const int own_line = tile.token + own * HALF;
      const int distance = Config::OWNS_KEYS ? line - own_line : own_line - line;
      const bool is_reached =
          distance + (HALF - 1) >= reach.nearest && distance - (HALF - 1) <= reach.farthest;
      half.seen_by |= (own * HALF < tile.tokens && is_reached) << own;
    }
    return half;
  }

  void claim() {
    if (lane_id() == 0) {
      next = atomicInc(&queue->next, 1u << 31);
    }
  }

  // The halves go from the last. Strips of keys then start together, and share their queries in L2.
  void load(const TileWork& tile, int head) {
    const int count = ceil_div(unsigned(tile.key_end - tile.key_begin), HALF);
    publish(pipes.work, shared.work,
            Work{head, tile.token, tile.tokens, tile.key_end, count * heads.streamed, tile.bad,
                 tile.first_part, tile.position});
    if (!count) {
      claim();
      return;
    }
    load_own(0, heads.operand_head(head), tile.token);
    for (int i = count - 1; i >= 0; i--) {
      // As late as hides the wait, so that the next item goes to the block that is nearest to done.
      if (i == min(count - 1, 1)) {
        claim();
      }
      const Half half = half_at(tile, tile.key_begin + i * HALF);
      for (int j = 0; j < heads.streamed; j++) {
        load_streamed(0, heads.streamed_head(head, j), half, tile.key_end);
      }
    }
  }

  void run(const TileWork* works) {
    const int tiles = queue->tiles;
    claim();  // even the first, so that items start in order however few blocks run at once
    for (next = shfl(next, 0); next < tiles * heads.count; next = shfl(next, 0)) {
      const ItemPlace place({heads.count, 1, 1}, tiles, next);
      load(TileWork(works[place.tile]), place.kv_head);
    }
    publish(pipes.work, shared.work, Work{});
    cp_async_wait_all();
  }
};

// TMA has also brought the next document's lines, and even a weight of 0 would not hide a NaN.
// Both consumers may write the same zeros.
inline void clear_lines_from(Operands& half, int first) {
  constexpr int PIECES = 8;  // of a line
  NO_UNROLL
  for (int i = first * PIECES + threadIdx.x % 128; i < HALF * PIECES; i += 128) {
    UNROLL
    for (Tile& tile : half.tiles) {
      ((float4*)tile.bytes)[i] = {};
    }
  }
  fence_async_proxy();
  sync_warpgroups();
}

// A long item's finished stretches (accumulation.cuh) wait in global memory. Each thread has its
// own words there, so no barrier is needed.
struct Stretches {
  static constexpr int HALVES = MAX_STRETCH / HALF;
  static constexpr int SUMS = 32 * (Config::K_BLOCKS + Config::V_BLOCKS);
  static constexpr int THREADS = 128 * CONSUMERS;

  float* of_blocks;  // [blocks, SUMS, THREADS]

  template <class Sums, class Visit>
  void for_each_sum(Sums& sums, Visit visit) const {
    float* words = of_blocks + blockIdx.x * SUMS * THREADS + threadIdx.x;
    UNROLL
    for (int i = 0; i < 32 * Config::K_BLOCKS * Sums::HAS_FIRST; i++) {
      visit(sums.first[i], words[i * THREADS]);
    }
    UNROLL
    for (int i = 0; i < 32 * Config::V_BLOCKS * Sums::HAS_SECOND; i++) {
      visit(sums.second[i], words[(32 * Config::K_BLOCKS + i) * THREADS]);
    }
  }

  // `run(count)` adds that many more halves to the sums.
  template <class Sums, class Run>
  void add_up(Sums& sums, int halves, Run run) const {
    NO_UNROLL
    for (int done = 0; done < halves; done += HALVES) {
      if (done) {
        for_each_sum(sums, [](float& sum, float& earlier) { earlier = sum, sum = 0.f; });
      }
      run(min(halves - done, HALVES));
      if (done) {
        for_each_sum(sums, [](float& sum, float& earlier) { sum += earlier; });
      }
    }
  }
};

// One of the gradients, `[tokens, own heads, size]`.
struct Output {
  const Strided<Config::Result, 2>& rows;
  int size;

  template <int SUMS>
  void store(const float (&sums)[SUMS], const Work& work, int own_half, float scale) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int line = own_half * HALF + lane_row(half);
      Config::Result* to = line < work.lines ? rows.at(work.first_line + line, work.head) : nullptr;
      store_row(to, sums, half, work.bad ? not_a_number() : scale, size);
    }
  }
};
