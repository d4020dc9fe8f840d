// Plans a prefill on the GPU, from the lengths as they are at launch: it cuts the batch into work
// items (work.cuh), and lists them with the longest first.
//
// The unit of that order is a band: up to BAND_TILES neighbouring query tiles of one request, with
// all their heads. A head's tiles of a band stand together, so they run at the same time, and share
// their keys in L2. If the items would leave SMs idle, the longest bands' keys are split
// (split-KV).
//
// One block does it all, and its warps take turns at the bands. Bound by latency.
//
// Macros: those of requests.cuh; TILE_KEYS.
#include "attention/heads.cuh"
#include "attention/prefill/work.cuh"
#include "attention/requests.cuh"
#include "attention/splits.cuh"

constexpr int WARPS = 32;
constexpr int BAND_TILES = 8;
constexpr int LENGTH_CLASSES = 256;

// In the time of one key tile: what each item costs besides its keys, what a whole tile of partial
// results costs to store and merge, and what the merge takes to start.
constexpr float ITEM_COST = 1.f;
constexpr float PART_COST = 3.f;
constexpr float MERGE_COST = 1.5f;

// How much there is room for: rows of partial results, and items beyond those of whole tiles.
struct SplitCapacity {
  int parts, items;
};

struct KeyRange {
  int begin, end;

  int tiles() const { return ceil_div(end - begin, TILE_KEYS); }
};

// Of the tokens from `first` on, counted within their request.
inline KeyRange visible_keys(const Requests& batch, const Request& r, int first, int tokens) {
  const int position = r.length - r.tokens + first;
  return {batch.first_visible_key(position), batch.causal ? max(position + tokens, 0) : r.length};
}

struct Band {
  int request;
  Request of;
  int first;  // token, within the request
  int tokens;
  int query_tiles;
  int key_tiles;  // of its last query tile, which has about the most

  Band(const Requests& batch, int b, const Request& r, int index) : request(b), of(r) {
    first = index * BAND_TILES * batch.tile_tokens;
    tokens = min(BAND_TILES * batch.tile_tokens, r.tokens - first);
    query_tiles = ceil_div(tokens, batch.tile_tokens);
    const int last_tokens = min(batch.tile_tokens, tokens);
    key_tiles = visible_keys(batch, r, first + tokens - last_tokens, last_tokens).tiles();
  }

  // So that no item has more than `limit` key tiles.
  int splits(int limit) const { return key_tiles <= limit ? 1 : ceil_div(key_tiles, limit); }

  // Eight classes to each doubling, read off a float's leading bits.
  int length_class(int limit) const {
    const float length = float(key_tiles) / splits(limit) + 1.f;
    return (__float_as_uint(length) - __float_as_uint(1.f)) >> 20;
  }
};

// Calls visit(band), in all lanes, for each band that falls to this warp.
template <class Visit>
void for_each_band(const Requests& batch, Visit visit) {
  int bands = 0;
  int next = threadIdx.x / 32;
  NO_UNROLL
  for (int first = 0; first <= batch.requests; first += 32) {
    const int b = first + lane_id();
    const Request r = b <= batch.requests ? batch.request(b) : Request{};
    const int own_bands = ceil_div(r.tokens, BAND_TILES * batch.tile_tokens);
    const int end = inclusive_scan(own_bands, bands);
    NO_UNROLL
    for (; next < bands; next += WARPS) {
      const int owner = __ffs(ballot(end > next)) - 1;
      const Request owners = {shfl(r.token, owner), shfl(r.tokens, owner), shfl(r.length, owner),
                              shfl(r.table_start, owner), bool(shfl<int>(r.bad, owner))};
      visit(Band(batch, first + owner, owners, next - shfl(end - own_bands, owner)));
    }
  }
}

// What follows from one limit on an item's key tiles. Long items are those near the limit.
struct Estimate {
  float cost, long_cost, long_items, parts, extra_items;

  void add(const Band& band, int limit, int heads, int tile_tokens) {
    const int splits = band.splits(limit);
    const int key_tiles = ceil_div(band.key_tiles, splits);
    const float items = float(band.query_tiles) * heads * splits;
    float each = key_tiles + ITEM_COST;
    if (splits > 1) {
      each += PART_COST * band.tokens / (band.query_tiles * tile_tokens);
      parts += float(band.tokens) * splits;
      extra_items += items - float(band.query_tiles) * heads;
    }
    cost += items * each;
    if (4 * key_tiles > 3 * limit) {
      long_cost += items * each;
      long_items += items;
    }
  }

  void add(const Estimate& other) {
    cost += other.cost;
    long_cost += other.long_cost;
    long_items += other.long_items;
    parts += other.parts;
    extra_items += other.extra_items;
  }

  // The long items run in whole waves, and the others fill the gaps.
  float time(int workers) const {
    const float waves = ceil_div(int(long_items), workers);
    const float merge = parts > 0.f ? MERGE_COST : 0.f;
    return fmaxf(cost / workers, waves * long_cost / fmaxf(long_items, 1.f)) + merge;
  }
};

struct SharedStorage {
  Estimate estimates[WARPS][32];
  int items_of_class[LENGTH_CLASSES];
  int placed_of_class[LENGTH_CLASSES];
  int longest;  // band, in key tiles
  int busy_warps;
  int limit;
  int parts;
  int split_tokens;
};

// Each lane tries cutting the longest band into a number of parts: 1 to 16, and then 15% more for
// each lane. The floats are summed in a fixed order, since the choice reaches the result's bits.
inline int choose_limit(SharedStorage& shared, const Requests& batch, int heads,
                        SplitCapacity capacity) {
  const int lane = lane_id();
  const int warp = threadIdx.x / 32;
  for_each_band(batch, [&](const Band& band) {
    if (lane == 0) {
      atomicMax(&shared.longest, band.key_tiles);
      atomicMax(&shared.busy_warps, warp + 1);
    }
  });
  __syncthreads();

  const int cuts = lane < 16 ? lane + 1 : int(16.f * fast_exp2((lane - 15) / 5.f));
  const int limit = max(ceil_div(shared.longest, cuts), 1);
  Estimate estimate = {};
  for_each_band(batch,
                [&](const Band& band) { estimate.add(band, limit, heads, batch.tile_tokens); });
  shared.estimates[warp][lane] = estimate;
  __syncthreads();

  if (warp == 0) {
    for (int other = 1; other < shared.busy_warps; other++) {
      estimate.add(shared.estimates[other][lane]);
    }
    const bool fits = estimate.parts <= capacity.parts && estimate.extra_items <= capacity.items;
    const unsigned speed = fits ? ~__float_as_uint(estimate.time(batch.workers)) : 0;
    const int best = __ffs(ballot(speed == __reduce_max_sync(ALL_LANES, speed))) - 1;
    if (lane == best) {
      shared.limit = limit;
    }
  }
  __syncthreads();
  return shared.limit;
}

// One lane adds `count` to `total`. All get what it was before.
inline int reserve(int& total, int count) {
  return shfl(lane_id() ? 0 : atomicAdd(&total, count), 0);
}

// Reserves room for a band's items, after all those of longer classes.
inline int place_items(SharedStorage& shared, int length_class, int count) {
  int longer = 0;
  UNROLL
  for (int other = lane_id(); other < LENGTH_CLASSES; other += 32) {
    longer += other > length_class ? shared.items_of_class[other] : 0;
  }
  return __reduce_add_sync(ALL_LANES, longer) +
         reserve(shared.placed_of_class[length_class], count);
}

// Tells merge.cu of a band whose keys are split. Returns its first row of partial results.
inline int list_split_tokens(SharedStorage& shared, const Band& band, int splits, int* split_tokens,
                             Splits* token_splits) {
  const int first_part = reserve(shared.parts, band.tokens * splits);
  const int first_listed = reserve(shared.split_tokens, band.tokens);
  for (int i = lane_id(); i < band.tokens; i += 32) {
    split_tokens[1 + first_listed + i] = band.of.token + band.first + i;
    token_splits[first_listed + i] = {first_part + i * splits, splits};
  }
  return first_part;
}

// Item `index` of a band, but for its scales. Tiles vary fastest, from the last, and then heads.
inline Work item_of(const Requests& batch, const Heads& heads, const Band& band, int splits,
                    int first_part, unsigned index) {
  const unsigned blocks = heads.blocks_per_kv_head();
  const unsigned head = index / band.query_tiles % (heads.kv * blocks);
  const int skipped = (band.query_tiles - 1 - index % band.query_tiles) * batch.tile_tokens;
  const int first = band.first + skipped;

  Work work = {band.request, band.of.table_start};
  work.kv_head = head / blocks;
  work.first_head = head % blocks * heads.per_block;
  work.token = band.of.token + first;
  work.tokens = min(batch.tile_tokens, band.tokens - skipped);
  work.position = batch.causal ? band.of.length - band.of.tokens + first : band.of.length;
  work.bad = band.of.bad;
  work.splits = splits;
  work.split = index / band.query_tiles / (heads.kv * blocks);
  work.first_part = first_part + skipped * splits;

  const KeyRange keys = visible_keys(batch, band.of, first, work.tokens);
  const auto start_of = [&](unsigned split) {
    return min(keys.begin + int(keys.tiles() * split / splits) * TILE_KEYS, keys.end);
  };
  work.key_begin = start_of(work.split);
  work.key_end = start_of(work.split + 1);
  return work;
}

// Without `split_tokens`, no keys are split. It gets their count, and then the tokens.
KERNEL(32 * WARPS)
schedule_prefill(Strided<const Length, 1> lengths, Strided<const PageOffset, 1> page_offsets,
                 Strided<const QueryOffset, 1> query_offsets, Strided<const float, 2> k_scale,
                 Strided<const float, 2> v_scale, WorkQueue* queue, Work* works, int* split_tokens,
                 Splits* token_splits, Batch sizes, Heads heads, SplitCapacity capacity,
                 float scale) {
  __shared__ SharedStorage shared;
  if (threadIdx.x < LENGTH_CLASSES) {
    shared.items_of_class[threadIdx.x] = 0;
    shared.placed_of_class[threadIdx.x] = 0;
  }
  if (threadIdx.x == 0) {
    shared.longest = shared.busy_warps = shared.parts = shared.split_tokens = 0;
  }
  __syncthreads();
  pdl_launch_dependents();
  pdl_wait();
  Requests batch = {sizes, lengths, page_offsets, query_offsets};
  batch.check_query_offsets();
  const int head_blocks = heads.kv * heads.blocks_per_kv_head();
  const int limit = split_tokens ? choose_limit(shared, batch, head_blocks, capacity) : MAX_KEYS;

  const auto items_of = [&](const Band& band) {
    return band.query_tiles * head_blocks * band.splits(limit);
  };
  for_each_band(batch, [&](const Band& band) {
    reserve(shared.items_of_class[band.length_class(limit)], items_of(band));
  });
  __syncthreads();

  for_each_band(batch, [&](const Band& band) {
    const int splits = band.splits(limit);
    const int first_item = place_items(shared, band.length_class(limit), items_of(band));
    const int first_part =
        splits > 1 ? list_split_tokens(shared, band, splits, split_tokens, token_splits) : 0;
    for (int i = lane_id(); i < items_of(band); i += 32) {
      Work work = item_of(batch, heads, band, splits, first_part, i);
      // A padding request has no keys, and its scales are not read.
      const bool has_keys = work.key_begin < work.key_end;
      const float of_keys = has_keys && k_scale.data ? k_scale(work.request, work.kv_head) : 1.f;
      work.score_scale = scale * of_keys;
      work.value_scale = has_keys && v_scale.data ? v_scale(work.request, work.kv_head) : 1.f;
      works[first_item + i] = work;
    }
  });
  __syncthreads();

  if (threadIdx.x < 32) {
    int count = 0;
    for (int i = lane_id(); i < LENGTH_CLASSES; i += 32) {
      count += shared.items_of_class[i];
    }
    count = __reduce_add_sync(ALL_LANES, count);
    if (threadIdx.x == 0) {
      *queue = {count, batch.workers};
    }
    if (threadIdx.x == 0 && split_tokens) {
      split_tokens[0] = shared.split_tokens;
    }
  }
}
