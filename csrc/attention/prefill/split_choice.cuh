// Chooses how far to split a prefill's keys (split-KV): it estimates the time under eight limits on
// an item's key tiles, one for each lane of an octet, and takes the best.
//
// The floats are summed in a fixed order, since the choice reaches the result's bits.
#pragma once
#include "attention/prefill/bands.cuh"

// In the time of one key tile: what each item costs besides its keys, what a whole tile of partial
// results costs to store and merge, and what the merge takes to start.
constexpr float ITEM_COST = 1.5f;
constexpr float PART_COST = 3.f;
constexpr float MERGE_COST = 1.5f;

// How much there is room for: rows of partial results, and TileWorks beyond those of whole tiles.
struct SplitCapacity {
  int parts, tiles;
};

// What follows from one limit. Long items are those near it.
struct Estimate {
  enum { COST, LONG_COST, LONG_ITEMS, PARTS, EXTRA_TILES, SUMS };
  float sums[SUMS];

  void add(const Band& band, int limit, int head_blocks, int tile_tokens) {
    const int splits = band.splits(limit);
    const int key_tiles = ceil_div(unsigned(band.key_tiles), unsigned(splits));
    const float items = float(band.query_tiles) * head_blocks * splits;
    const float parts = splits > 1 ? float(band.tokens) * splits : 0.f;
    const float cost =
        items * (key_tiles + ITEM_COST) + parts * head_blocks * PART_COST / tile_tokens;
    const bool is_long = 4 * key_tiles > 3 * limit;
    sums[COST] += cost;
    sums[LONG_COST] += is_long ? cost : 0.f;
    sums[LONG_ITEMS] += is_long ? items : 0.f;
    sums[PARTS] += parts;
    sums[EXTRA_TILES] += float(band.query_tiles) * (splits - 1);
  }

  void add(const Estimate& other) {
    UNROLL
    for (int i = 0; i < SUMS; i++) {
      sums[i] += other.sums[i];
    }
  }

  void sum_over_octets() {
    UNROLL
    for (float& sum : sums) {
      sum += shfl_xor(sum, BAND_TILES);
      sum += shfl_xor(sum, 2 * BAND_TILES);
    }
  }

  bool fits(SplitCapacity capacity) const {
    return sums[PARTS] <= capacity.parts && sums[EXTRA_TILES] <= capacity.tiles;
  }

  // The long items run in whole waves, and the others fill the gaps.
  float time(unsigned workers) const {
    const float waves = ceil_div(unsigned(sums[LONG_ITEMS]), workers);
    const float of_waves = waves * sums[LONG_COST] / fmaxf(sums[LONG_ITEMS], 1.f);
    return fmaxf(sums[COST] / workers, of_waves) + (sums[PARTS] > 0.f ? MERGE_COST : 0.f);
  }
};

struct SplitChoice {
  Estimate estimates[WARPS][BAND_TILES];
  float key_tiles[WARPS];
  unsigned longest[WARPS];

  // Lane 0 of an octet splits nothing. The others cut the longest band so that, were all bands like
  // it, the items would just fill a number of waves.
  int own_limit(OwnBands& bands, int head_blocks, int warps) {
    float total = 0.f;
    unsigned most = 1;
    bands.for_each([&](const Band& band) {
      total += lane_in_octet() < band.query_tiles ? band.key_tiles : 0;
      most = max(most, unsigned(band.key_tiles));
    });
    total = warp_sum(total);
    most = __reduce_max_sync(ALL_LANES, most);
    if (lane_id() == 0) {
      key_tiles[threadIdx.x / 32] = total;
      longest[threadIdx.x / 32] = most;
    }
    __syncthreads();
    total = warp_sum(lane_id() < warps ? key_tiles[lane_id()] : 0.f);
    most = __reduce_max_sync(ALL_LANES, lane_id() < warps ? longest[lane_id()] : 0);

    const int lane = lane_in_octet();
    const float waves = lane <= 4 ? lane / 2.f : lane - 2.f;
    const float cuts = waves * bands.batch.workers * most / fmaxf(total * head_blocks, 1.f);
    return ceil_div(most, max(unsigned(cuts), 1u));
  }

  // All threads call it, and get the same.
  int best_limit(OwnBands& bands, int head_blocks, SplitCapacity capacity, int warps) {
    const int limit = own_limit(bands, head_blocks, warps);
    Estimate own = {};
    bands.for_each(
        [&](const Band& band) { own.add(band, limit, head_blocks, bands.batch.tile_tokens); });
    own.sum_over_octets();
    if (lane_id() < BAND_TILES) {
      estimates[threadIdx.x / 32][lane_id()] = own;
    }
    __syncthreads();

    Estimate all = {};
    NO_UNROLL
    for (int warp = lane_id() / BAND_TILES; warp < warps; warp += OCTETS) {
      all.add(estimates[warp][lane_in_octet()]);
    }
    all.sum_over_octets();
    const unsigned speed = all.fits(capacity) ? ~__float_as_uint(all.time(bands.batch.workers)) : 0;
    return shfl(limit, __ffs(ballot(speed == __reduce_max_sync(ALL_LANES, speed))) - 1);
  }
};
