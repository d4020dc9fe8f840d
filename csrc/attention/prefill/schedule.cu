// Plans a prefill on the GPU, from the lengths as they are at launch. It lists the query tiles
// (work.cuh) with the longest first, by a counting sort of their bands. If they would leave SMs
// idle, it splits the longest ones' keys.
//
// One block does it all. Bound by latency.
#include "common/numeric.cuh"

struct Config {
  using Length = PLANNED;                    // of `seq_lens`
  using PageOffset = PLANNED;                // of the offsets into a flat page table
  using QueryOffset = PLANNED;               // of `cu_seqlens_q`
  static constexpr int TILE_KEYS = PLANNED;  // keys in a tile
};

#include "attention/prefill/split_choice.cuh"
#include "attention/splits.cuh"

constexpr int LENGTH_CLASSES = 64;

struct Counters {
  int tiles_of_class[LENGTH_CLASSES];
  int placed_of_class[LENGTH_CLASSES];
  int parts;
  int split_tokens;
};

// Four classes to each doubling, read off a float's leading bits.
inline int length_class(const Band& band, unsigned splits) {
  const float length = band.key_tiles / splits + 1;
  return min(int(__float_as_uint(length) - __float_as_uint(1.f) >> 21), LENGTH_CLASSES - 1);
}

// One lane of an octet adds `count` to `total`. All get what it was before.
inline int reserve(int& total, int count) {
  const int before = count && lane_in_octet() == 0 ? atomicAdd(&total, count) : 0;
  return shfl(before, lane_id() - lane_in_octet());
}

// By a whole octet.
inline int tiles_longer_than(const Counters& counters, int own_class) {
  int tiles = 0;
  UNROLL
  for (int first = 0; first < LENGTH_CLASSES; first += BAND_TILES) {
    const int other = first + lane_in_octet();
    tiles += other > own_class ? counters.tiles_of_class[other] : 0;
  }
  UNROLL
  for (int step = 1; step < BAND_TILES; step *= 2) {
    tiles += shfl_xor(tiles, step);
  }
  return tiles;
}

// Tells merge.cu of a band whose keys are split. Returns its first row of partial results.
inline int list_split_tokens(Counters& counters, const Band& band, int splits, int* split_tokens,
                             Splits* token_splits) {
  const int tokens = splits > 1 ? band.tokens : 0;
  const int first_part = reserve(counters.parts, tokens * splits);
  const int first_listed = reserve(counters.split_tokens, tokens);
  NO_UNROLL
  for (int i = lane_in_octet(); i < tokens; i += BAND_TILES) {
    split_tokens[1 + first_listed + i] = band.of.token + band.first + i;
    token_splits[first_listed + i] = {first_part + i * splits, splits};
  }
  return first_part;
}

// Number `index` of a band's. Query tiles vary fastest, from the last.
inline TileWork tile_work(const Requests& batch, const Band& band, unsigned splits, int first_part,
                          unsigned index) {
  const int skipped = (band.query_tiles - 1 - index % band.query_tiles) * batch.tile_tokens;
  const int first = band.first + skipped;
  TileWork work = {band.request, band.of.table_start, band.of.token + first};
  work.tokens = min(batch.tile_tokens, band.tokens - skipped);
  work.position = batch.causal ? band.of.length - band.of.tokens + first : band.of.length;
  work.bad = band.of.bad;
  work.splits = splits;
  work.split = index / band.query_tiles;
  work.first_part = first_part + skipped * splits;

  const KeyRange keys = visible_keys(batch, band.of, first, work.tokens);
  const unsigned each = keys.tiles() / splits;
  const int with_one_more = keys.tiles() % splits;
  const auto start_of = [&](int split) {
    return min(keys.begin + int(each * split + min(split, with_one_more)) * Config::TILE_KEYS,
               keys.end);
  };
  work.key_begin = start_of(work.split);
  work.key_end = start_of(work.split + 1);
  return work;
}

// Without `split_tokens`, no keys are split. It gets their count, and then the tokens.
KERNEL(32 * WARPS)
schedule_prefill(Strided<const Config::Length, 1> lengths,
                 Strided<const Config::PageOffset, 1> page_offsets,
                 Strided<const Config::QueryOffset, 1> query_offsets, WorkQueue* queue,
                 TileWork* works, int* split_tokens, Splits* token_splits, Batch sizes,
                 SplitCapacity capacity, int head_blocks) {
  __shared__ Counters counters;
  __shared__ SplitChoice choice;
  Requests batch = {sizes, lengths, page_offsets, query_offsets};
  const int numbers = band_numbers(batch);
  const int warps = min(ceil_div(numbers, OCTETS), WARPS);
  pdl_launch_dependents();
  if (threadIdx.x < sizeof counters / sizeof(int)) {
    ((int*)&counters)[threadIdx.x] = 0;
  }
  batch.prefetch(threadIdx.x);
  __syncthreads();
  if (threadIdx.x / 32 >= warps) {
    return;
  }
  pdl_wait();

  batch.check_query_offsets();
  OwnBands bands(batch, numbers);
  const int limit =
      split_tokens ? choice.best_limit(bands, head_blocks, capacity, warps) : MAX_KEYS;
  bands.for_each([&](const Band& band) {
    const int splits = band.splits(limit);
    reserve(counters.tiles_of_class[length_class(band, splits)], band.query_tiles * splits);
  });
  __syncthreads();

  bands.for_each([&](const Band& band) {
    const int splits = band.splits(limit);
    const int count = band.query_tiles * splits;
    const int own_class = length_class(band, splits);
    const int place = tiles_longer_than(counters, own_class) +
                      reserve(counters.placed_of_class[own_class], count);
    const int first_part = list_split_tokens(counters, band, splits, split_tokens, token_splits);
    NO_UNROLL
    for (int i = lane_in_octet(); i < count; i += BAND_TILES) {
      works[place + i] = tile_work(batch, band, splits, first_part, i);
    }
  });
  const int tiles = tiles_longer_than(counters, -1);
  __syncthreads();
  if (threadIdx.x == 0) {
    *queue = {tiles, unsigned(batch.workers)};
    if (split_tokens) {
      split_tokens[0] = counters.split_tokens;
    }
  }
}
