// Cuts a product into tiles and deals them to the clusters in turn. All that tells the dense,
// grouped, masked and weight-gradient products apart is here.
//
// `a` has a row for each token and `b` one for each weight. A step is 128 values of K. A cluster is
// either a PAIR of blocks with neighbouring tiles of tokens, or SPLIT blocks with parts of K.
// Macros: MODE; Entry; TOKENS, WEIGHTS (of a tile); PAIR, SPLIT.
#pragma once
#include "common.cuh"

// What `index` holds: nothing; each group's end row; each row's group; each group's live rows; and
// for OUTER, nothing or each group's end in K.
enum Mode { DENSE, OFFSETS, ROW_GROUPS, MASKED, OUTER };
constexpr int CLUSTER = PAIR * SPLIT;
constexpr int BAND = 2048 / (TOKENS * PAIR);  // the tiles in flight form a square, whose operands stay in L2

struct Sizes { int M, N, K, G; };

struct alignas(16) Tile {
  int token, token_end, weight, group, first_step, steps;
  float fill;      // what the sums start from: 0, or NaN for a bad index
  bool same_weights;  // as the other block of the pair
  bool is_last;       // of this block

  int a_batch() const { return MODE == MASKED ? group : 0; }
  int b_batch() const { return MODE == OUTER ? 0 : group; }
  int out_batch() const { return MODE == MASKED || MODE == OUTER ? group : 0; }
};

struct Schedule : Sizes {
  Strided<const Entry, 1> index;

  // All of group g, as one tile. After the last group of OFFSETS comes one for the padding.
  Tile whole(int g, bool disordered) const {
    const Tile bad = {0, M, 0, g, 0, 0, not_a_number()};
    Tile all = {0, M, 0, g, 0, (K + 127) / 128};
    if (MODE == OFFSETS) {
      if (disordered) return g ? Tile{} : bad;
      all.token = g ? index(g - 1) : 0;
      if (g < G) all.token_end = index(g);
      else all.steps = 0;
    } else if (MODE == MASKED) {
      if (u64(index(g)) > M) return bad;
      all.token_end = index(g);
    } else if (MODE == OUTER && index.data) {
      const i64 begin = g ? index(g - 1) : 0, end = index(g);
      if (begin < 0 || end < begin || end > K || (begin % 128 && begin < K) || (end % 128 && end < K)) return bad;
      if (begin == end) return {};
      all.first_step = begin / 128, all.steps = (end - begin + 127) / 128;
    }
    return all;
  }

  // Tile i of a group that is `height` clusters' worth of tokens high.
  Tile part(Tile tile, unsigned i, unsigned height, unsigned width) const {
    const unsigned rank = blockIdx.x % CLUSTER, top = i / (BAND * width) * BAND,
        rows = min(unsigned(BAND), height - top);
    i -= top * width;
    tile.token += ((top + i % rows) * PAIR + rank % PAIR) * TOKENS, tile.weight = i / rows * WEIGHTS;
    tile.same_weights = true;
    if (MODE == ROW_GROUPS) {
      const auto group_at = [&](int row) { return row < M && u64(index(row)) < G ? int(index(row)) : -1; };
      const int own = group_at(tile.token), other = PAIR == 2 ? group_at(tile.token ^ TOKENS) : own;
      tile.group = own < 0 ? other : own, tile.same_weights = other < 0 || other == tile.group;
      if (tile.group < 0) tile.steps = 0;
    }
    const int share = (tile.steps + SPLIT - 1) / SPLIT, skipped = min(int(rank / PAIR) * share, tile.steps);
    tile.first_step += skipped, tile.steps = min(share, tile.steps - skipped);
    return tile;
  }

  // Called by a whole warp, which counts the tiles of 32 groups at a time. Stops when `visit` says so.
  template <class Visit> void for_each_tile(Visit visit) const {
    const int groups = MODE == OFFSETS ? G + 1 : MODE == MASKED || MODE == OUTER ? G : 1, lane = lane_index();
    const int width = (N - 1) / WEIGHTS + 1;
    const auto height = [](Tile all) { return (all.token_end - all.token + TOKENS * PAIR - 1) / (TOKENS * PAIR); };
    bool disordered = false;
    if (MODE == OFFSETS) {
      NO_UNROLL for (int g = lane; g < G; g += 32) disordered |= index(g) < (g ? index(g - 1) : 0) || index(g) > M;
      disordered = ballot(disordered);
    }
    int next = blockIdx.x / CLUSTER, seen = 0;
    NO_UNROLL for (int first = 0; first < groups; first += 32) {
      const int own = first + lane < groups ? height(whole(first + lane, disordered)) * width : 0;
      const int end = groups == 1 ? seen = from_lane(own, 0) : running_sum(own, false, seen);
      NO_UNROLL for (; next < seen; next += gridDim.x / CLUSTER) {
        const int found = groups == 1 ? 0 : __ffs(ballot(next < end)) - 1;
        const Tile all = whole(first + found, disordered);
        Tile tile = part(all, next - from_lane(end - own, found), height(all), width);
        tile.is_last = first + 32 >= groups && next + gridDim.x / CLUSTER >= seen;
        if (!visit(tile)) return;
      }
    }
  }
};
