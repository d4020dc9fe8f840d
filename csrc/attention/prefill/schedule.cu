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
#include "attention/prefill/widening.cuh"
#include "attention/splits.cuh"

struct Counters {
  LongestFirst order;
  int parts;
  int split_tokens;
};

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
                 SplitCapacity capacity, Widening widening, int head_blocks) {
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
    const unsigned splits = band.splits(limit);
    counters.order.count(band.key_tiles / splits, band.query_tiles * splits);
  });
  __syncthreads();

  bands.for_each([&](const Band& band) {
    const int splits = band.splits(limit);
    const int count = band.query_tiles * splits;
    const int place = counters.order.place(band.key_tiles / unsigned(splits), count);
    const int first_part = list_split_tokens(counters, band, splits, split_tokens, token_splits);
    NO_UNROLL
    for (int i = lane_in_octet(); i < count; i += BAND_TILES) {
      TileWork work = tile_work(batch, band, splits, first_part, i);
      const bool is_widened = widening.takes(batch, band.of);
      work.widened_row = is_widened ? widening.row_of(batch, band.of, work.key_begin) : -1;
      works[place + i] = work;
    }
  });
  const int tiles = counters.order.total();
  __syncthreads();
  if (threadIdx.x == 0) {
    *queue = {tiles, unsigned(batch.workers)};
    if (split_tokens) {
      split_tokens[0] = counters.split_tokens;
    }
  }
}
