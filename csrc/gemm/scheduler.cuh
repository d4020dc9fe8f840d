// Cuts a product into tiles and deals them to the clusters in turn. All that tells the dense,
// grouped (MoE), masked and weight-gradient products apart is here.
//
// `a` has a row for each token and `b` one for each weight. A tile is BLOCK_M tokens by BLOCK_N
// weights, and a k-block is 128 values of K. A cluster is either MULTICAST blocks with neighbouring
// tiles of tokens, which share their loads of the weights, or SPLIT_K blocks with parts of K.
//
// With GATED, `b` has 2 * N rows, a gate's and then up's, and a tile takes as many of each.
#pragma once
#include "common/tensor.cuh"
#include "common/warp.cuh"

// As in gemm/inputs.py. Each says what `grouping` holds.
enum Mode {
  DENSE,       // nothing
  OFFSETS,     // each group's end row
  ROW_GROUPS,  // each row's group
  MASKED,      // each group's count of live rows
  WGRAD,       // nothing, or each group's end in K
  EXPERTS,     // as OFFSETS, from our own sort: they are valid, and no later row is wanted
};

constexpr int BLOCK_K = 128;
constexpr int RESULT_COLUMNS = Config::GATED ? Config::BLOCK_N / 2 : Config::BLOCK_N;  // of a tile
constexpr int CLUSTER = Config::MULTICAST * Config::SPLIT_K;

// Tiles are rasterised in bands of this many tokens, so that those in flight form a square whose
// operands stay in L2.
constexpr int BAND_TOKENS = 2048;
constexpr int BAND_HEIGHT = BAND_TOKENS / (Config::BLOCK_M * Config::MULTICAST);

struct Problem {
  int M, N, K, G;
};

struct alignas(16) Tile {
  int token;      // the first
  int token_end;  // of its group
  int weight;     // the first
  int group;
  int first_k_block;
  int k_blocks;       // -1 tells the consumers that no tile is left
  float initial;      // what the accumulators start from: 0, or NaN for a bad index
  bool same_weights;  // as the other block of a multicast pair
  bool is_last;       // of this block

  int a_batch() const { return Config::MODE == MASKED ? group : 0; }
  int b_batch() const { return Config::MODE == WGRAD ? 0 : group; }
  int out_batch() const { return Config::MODE == MASKED || Config::MODE == WGRAD ? group : 0; }
};

struct Scheduler : Problem {
  Strided<const Config::GroupIndex, 1> grouping;

  // After the last group of OFFSETS comes one for the padding rows.
  int group_count() const {
    return Config::MODE == OFFSETS                               ? G + 1
           : Config::MODE == DENSE || Config::MODE == ROW_GROUPS ? 1
                                                                 : G;
  }

  bool has_bad_offsets() const {
    if constexpr (Config::MODE != OFFSETS) {
      return false;
    }
    bool bad = false;
    NO_UNROLL
    for (int g = lane_id(); g < G; g += 32) {
      bad |= grouping(g) < (g ? grouping(g - 1) : 0) || grouping(g) > M;
    }
    return ballot(bad);
  }

  // All of group g, as one tile.
  Tile whole_group(int g, bool bad_offsets) const {
    const Tile all_nan = {0, M, 0, g, 0, 0, not_a_number()};
    Tile whole = {0, M, 0, g, 0, ceil_div(K, BLOCK_K)};
    if (Config::MODE == OFFSETS || Config::MODE == EXPERTS) {
      if (bad_offsets) {
        return g ? Tile{} : all_nan;
      }
      whole.token = g ? grouping(g - 1) : 0;
      if (g < G) {
        whole.token_end = grouping(g);
      } else {
        whole.k_blocks = 0;
      }
    } else if (Config::MODE == MASKED) {
      if (u64(grouping(g)) > M) {
        return all_nan;
      }
      whole.token_end = grouping(g);
    } else if (Config::MODE == WGRAD && grouping.data) {
      const i64 begin = g ? grouping(g - 1) : 0;
      const i64 end = grouping(g);
      if (begin < 0 || end < begin || end > K || (begin % BLOCK_K && begin < K) ||
          (end % BLOCK_K && end < K)) {
        return all_nan;
      }
      if (Config::ACCUMULATE && begin == end) {
        return {};
      }
      whole.first_k_block = begin / BLOCK_K;
      whole.k_blocks = ceil_div(end - begin, BLOCK_K);
    }
    return whole;
  }

  // In clusters' worth of tokens.
  static int height_of(Tile whole) {
    return ceil_div(whole.token_end - whole.token, Config::BLOCK_M * Config::MULTICAST);
  }

  // For ROW_GROUPS. -1 stands for padding and for a bad group.
  int group_of_row(int row) const {
    return row < M && in_range(grouping(row), G) ? int(grouping(row)) : -1;
  }

  // This block's share of tile i of a group, which is `height` by `width` tiles.
  Tile cut_tile(Tile tile, unsigned i, unsigned height, unsigned width) const {
    const unsigned rank = blockIdx.x % CLUSTER;
    const unsigned band_top = i / (BAND_HEIGHT * width) * BAND_HEIGHT;
    const unsigned band_height = min(unsigned(BAND_HEIGHT), height - band_top);
    const unsigned in_band = i - band_top * width;
    tile.token +=
        ((band_top + in_band % band_height) * Config::MULTICAST + rank % Config::MULTICAST) *
        Config::BLOCK_M;
    tile.weight = in_band / band_height * RESULT_COLUMNS;
    tile.same_weights = true;
    if (Config::MODE == ROW_GROUPS) {
      const int own = group_of_row(tile.token);
      const int other = Config::MULTICAST == 2 ? group_of_row(tile.token ^ Config::BLOCK_M) : own;
      tile.group = own < 0 ? other : own;
      tile.same_weights = other < 0 || other == tile.group;
      if (tile.group < 0) {
        tile.k_blocks = 0;
      }
    }
    const int share = ceil_div(tile.k_blocks, Config::SPLIT_K);
    const int skipped = min(int(rank / Config::MULTICAST) * share, tile.k_blocks);
    tile.first_k_block += skipped;
    tile.k_blocks = min(share, tile.k_blocks - skipped);
    return tile;
  }

  // Called by a whole warp, which counts the tiles of 32 groups at a time. It stops early when
  // `visit` returns false.
  template <class Visit>
  void for_each_tile(Visit visit) const {
    const int groups = group_count();
    const int lane = lane_id();
    const int width = ceil_div(N, RESULT_COLUMNS);
    const bool bad_offsets = has_bad_offsets();
    if (Config::MODE == EXPERTS) {
      // The loop below would wait for L2 once for each 32 of them.
      Vec<Config::GroupIndex, 1>().load(grouping.at(lane * 32), lane * 32 < G);
    }
    int next = blockIdx.x / CLUSTER;
    int counted = 0;
    NO_UNROLL
    for (int first = 0; first < groups; first += 32) {
      // Lane i has the tiles of group first + i, and where they end among all.
      const int lane_tiles =
          first + lane < groups ? height_of(whole_group(first + lane, bad_offsets)) * width : 0;
      if (groups == 1) {
        counted = shfl(lane_tiles, 0);
      }
      const int lane_end = groups == 1 ? counted : inclusive_scan(lane_tiles, counted);
      NO_UNROLL
      for (; next < counted; next += gridDim.x / CLUSTER) {
        const int found = groups == 1 ? 0 : __ffs(ballot(next < lane_end)) - 1;
        const Tile whole = whole_group(first + found, bad_offsets);
        Tile tile =
            cut_tile(whole, next - shfl(lane_end - lane_tiles, found), height_of(whole), width);
        tile.is_last = first + 32 >= groups && next + gridDim.x / CLUSTER >= counted;
        if (!visit(tile)) {
          return;
        }
      }
    }
  }
};
