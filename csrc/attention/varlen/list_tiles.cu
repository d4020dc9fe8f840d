// Cuts packed documents into tiles (prefill/work.cuh), and lists them with the longest first.
//
// All the tokens count as one request with one page, so a tile's keys are a range of them. Where a
// pass owns the keys, a tile's "tokens" are keys, and its "keys" are the queries that see them. Its
// `first_part` is then its document's number, and its `position` that document's first token.
// One block does it all, and a warp takes a document. Bound by latency.
#include "common/numeric.cuh"

struct Config {
  using Row = PLANNED;     // of `rows`, which is absent
  using Offset = PLANNED;  // of `offsets`
  using Count = PLANNED;   // of `commit`, which is absent
};

#include "attention/prefill/longest_first.cuh"
#include "common/requests.cuh"

constexpr int THREADS = 1024;
constexpr int LENGTH_UNIT = 64;  // tokens

// As `Tiling` in attention/varlen/tiles.py. Without a window, `window` is more than any length.
struct Tiling {
  int tokens, owns_keys, causal, window;
};

struct Document {
  int begin, end;
  int number;
};

// Number 0 is the padding at the end, which under bad offsets has all the tokens.
inline Document document_of(const Requests& batch, int number, bool bad_offsets) {
  if (number > batch.count || (number ? bad_offsets : !batch.offsets.data)) {
    return {};
  }
  if (!batch.offsets.data) {
    return {(number - 1) * batch.T, number * batch.T, number};
  }
  if (number == 0) {
    return {bad_offsets ? 0 : int(batch.offsets(batch.count)), batch.T, 0};
  }
  return {int(batch.offsets(number - 1)), int(batch.offsets(number)), number};
}

inline TileWork tile_of(const Document& document, const Tiling& tiling, int first) {
  TileWork work = {0, 0, first, min(tiling.tokens, document.end - first)};
  work.position = tiling.owns_keys ? document.begin : tiling.causal ? first : document.end;
  work.first_part = document.number;
  work.splits = 1;
  if (document.number == 0) {
    work.split = 1;  // which does not take the sink
    return work;
  }
  work.key_begin = document.begin;
  work.key_end = document.end;
  const int end = first + work.tokens;
  if (tiling.causal && tiling.owns_keys) {
    work.key_begin = first;
    work.key_end = end + min(tiling.window, document.end - end);
  } else if (tiling.causal) {
    work.key_begin = max(document.begin, first - tiling.window);
    work.key_end = end;
  }
  return work;
}

// A run is up to 32 neighbouring tiles of a document, which stay together in the list. All lanes
// of a warp call `visit(tile, its run's length, its run's tiles)`. Only the first lanes have a
// tile.
template <class Visit>
void for_each_tile(const Requests& batch, const Tiling& tiling, bool bad_offsets, Visit visit) {
  for (int first = 0; first <= batch.count; first += THREADS) {
    // A list may end with very many empty documents.
    if (first && batch.offsets.data && batch.offsets(first - 1) == batch.offsets(batch.count)) {
      break;
    }
    const Document own = document_of(batch, first + lane_id() * 32 + threadIdx.x / 32, bad_offsets);
    for (unsigned left = ballot(own.begin < own.end); left; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const Document document = {shfl(own.begin, lane), shfl(own.end, lane),
                                 shfl(own.number, lane)};
      const int tiles = ceil_div(unsigned(document.end - document.begin), tiling.tokens);
      for (int i = lane_id(); i - lane_id() < tiles; i += 32) {
        const int rank = min(i, tiles - 1);  // by length
        const int number = tiling.owns_keys ? rank : tiles - 1 - rank;
        const TileWork work = tile_of(document, tiling, document.begin + number * tiling.tokens);
        const int length = shfl(work.key_end - work.key_begin, 0);
        visit(work, length / LENGTH_UNIT, min(tiles - i + lane_id(), 32));
      }
    }
  }
}

// `page` gets the number of the one page.
KERNEL(THREADS)
list_tiles(WorkQueue* queue, int* page, TileWork* works, Requests batch, Tiling tiling,
           int workers) {
  __shared__ LongestFirst order;
  if (threadIdx.x < sizeof order / sizeof(int)) {
    ((int*)&order)[threadIdx.x] = 0;
  }
  pdl_launch_dependents();
  pdl_wait();
  const bool bad_offsets = batch.has_bad_offsets();
  const bool in_first_octet = lane_id() < BAND_TILES;  // which speaks for the run
  for_each_tile(batch, tiling, bad_offsets, [&](const TileWork&, int length, int tiles) {
    order.count(length, in_first_octet ? tiles : 0);
  });
  __syncthreads();
  // A document's tiles stay in order, since one warp places them. one_pass.cu relies on that.
  for_each_tile(batch, tiling, bad_offsets, [&](TileWork work, int length, int tiles) {
    const int place = shfl(order.place(length, in_first_octet ? tiles : 0), 0);
    work.bad = bad_offsets;
    if (lane_id() < tiles) {
      works[place + lane_id()] = work;
    }
  });
  if (const int tiles = order.total(); threadIdx.x == 0) {
    *queue = {tiles, unsigned(workers)};
    *page = 0;
  }
}
