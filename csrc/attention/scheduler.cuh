// A stream-K scheduler: it divides a batch evenly among the blocks, from the lengths as they are at
// launch.
//
// A query tile is up to `tile_tokens` queries of one request. It costs its tiles of keys, and one
// more for its prologue and epilogue. Laid end to end, the query tiles are cut into equal runs, one
// for each worker. A worker has a block for each KV head, or several for a large GQA group, so that
// it reads whole pages at once. A segment is the part of a query tile that falls to one worker.
//
// Macros: Length, PageOffset, QueryOffset (index types); SPLIT_KV (without it no query tile is cut,
// so that its bits depend on its own request alone).
#pragma once
#include "attention/splits.cuh"
#include "common/tensor.cuh"
#include "common/warp.cuh"

// Key tiles start at multiples of this, whatever the window.
constexpr int TILE_KEYS = 64;
constexpr i64 MAX_KEYS = 1ll << 30;

// `table_size` is the page table's last size. A `window` of -1 is none.
struct Batch {
  int requests, tokens, max_queries, tile_tokens, workers, page_size, table_size, causal, window;
};

struct Segment {
  int request;
  int token;      // the query tile's first token in q
  int tokens;     // how many it has
  int position;   // of the first token among the keys
  int key_begin;  // of the keys in this segment that any of the tokens sees
  int key_end;
  i64 table_start;  // of the request, in a flat page table
  Splits splits;
  bool bad;  // the request has a bad index value, and gives NaN

  int first_tile_key() const { return key_begin / TILE_KEYS * TILE_KEYS; }
};

struct Scheduler : Batch {
  Strided<const Length, 1> lengths;
  Strided<const PageOffset, 1> page_offsets;
  Strided<const QueryOffset, 1> query_offsets;

  // Set by `start`.
  bool bad_offsets;
  int first_request;  // of this worker
  i64 total_cost;
  i64 begin;  // this worker's run, as costs
  i64 end;
  i64 cost_before;  // of all requests before `first_request`

  struct Request {
    int token, tokens, length;
    int query_tiles;
    int key_tiles;  // the most for any of its query tiles
    i64 table_start;
    bool bad;
  };

  int first_visible_key(int position) const {
    return window < 0 || position < window ? 0 : position - window;
  }

  int worker_at(i64 cost) const { return ((cost + 1) * workers - 1) / total_cost; }

  // One past the last request stands for the padding tokens, or for all if their offsets are bad.
  Request request(int b) const {
    Request r = {b, b < requests};
    if (query_offsets.data) {
      r.token = bad_offsets ? 0 : query_offsets(b);
      r.tokens = (b < requests ? query_offsets(b + 1) : tokens) - r.token;
    }
    r.bad = bad_offsets;
    // Decoding is spared the division.
    r.query_tiles = r.tokens <= tile_tokens ? r.tokens > 0 : ceil_div(r.tokens, tile_tokens);
    if (b == requests) {
      return r;
    }

    const i64 length = lengths(b);
    i64 pages = table_size;
    if (page_offsets.data) {
      const i64 start = page_offsets(b);
      const i64 stop = page_offsets(b + 1);
      r.table_start = start;
      pages = start < 0 || stop > table_size || stop < start ? 0 : stop - start;
    }
    r.bad = length < 0 || length > min(pages * page_size, MAX_KEYS) || r.tokens > max_queries;
    if (r.bad || !length) {
      return r;
    }

    r.length = length;
    r.key_tiles =
        ceil_div(r.length, TILE_KEYS) - first_visible_key(r.length - r.tokens) / TILE_KEYS;
    if (window >= 0) {
      r.key_tiles = min(r.key_tiles, (window + tile_tokens) / TILE_KEYS + 2);
    }
    return r;
  }

  void check_query_offsets() {
    bool bad = query_offsets(0) != 0 || query_offsets(requests) > tokens;
    NO_UNROLL
    for (int b = lane_id(); b < requests; b += 32) {
      bad |= query_offsets(b + 1) < query_offsets(b);
    }
    if (ballot(bad)) {
      bad_offsets = true;
      requests = 0;
    }
  }

  // Each warp finds for itself where its worker starts, by a 32-way search over the requests.
  void start(int worker) {
    const int lane = lane_id();
    if (query_offsets.data) {
      check_query_offsets();
    }
    NO_UNROLL
    for (int count = requests + 1; count > 1 || !total_cost;) {
      const int per_lane = ceil_div(count, 32);
      i64 lane_cost = 0;
      NO_UNROLL
      for (int i = lane * per_lane;
           i < min(lane * per_lane + per_lane, count) && first_request + i <= requests; i++) {
        const Request r = request(first_request + i);
        lane_cost += i64(r.query_tiles) * (r.key_tiles + 1);
      }
      i64 sum = 0;
      const i64 cost_after_lane = cost_before + inclusive_scan(lane_cost, sum);
      if (!total_cost) {  // the first round covers all the requests
        total_cost = max(sum, 1ll);
        workers = min(total_cost, i64(workers));  // so that no run is empty
        begin = total_cost * worker / workers;
        end = total_cost * (worker + 1) / workers;
      }
      const int found = __ffs(ballot(cost_after_lane > begin || lane == 31)) - 1;
      cost_before = shfl(cost_after_lane - lane_cost, found);
      first_request += found * per_lane;
      count = per_lane;
    }
  }

  // This worker's part of a query tile, whose cost starts at `at`.
  Segment segment(int b, const Request& r, int query_tile, i64 at) const {
    const int first_tile = max(begin - at, 0ll);
    const int end_tile = SPLIT_KV ? min(end - at, i64(r.key_tiles)) : r.key_tiles;
    const int skipped = query_tile * tile_tokens;
    const int count = min(tile_tokens, r.tokens - skipped);
    const int position = r.length - r.tokens + skipped;
    const int first_key = first_visible_key(position);
    Splits splits = {0, 1};
    if (first_tile > 0 || end_tile < r.key_tiles) {
      splits.first = worker_at(at);
      splits.count = worker_at(at + r.key_tiles - 1) - splits.first + 1;
    }
    const int key_begin = max(first_key, (first_key / TILE_KEYS + first_tile) * TILE_KEYS);
    const int key_end =
        min(causal ? position + count : r.length, (first_key / TILE_KEYS + end_tile) * TILE_KEYS);
    return {b,       r.token + skipped, count,  position, key_begin,
            key_end, r.table_start,     splits, r.bad};
  }

  template <class Visit>
  void for_each_segment(Visit visit) const {
    i64 cost = cost_before;
    for (int b = first_request; b <= requests && cost < end; b++) {
      const Request r = request(b);
      const int tile_cost = r.key_tiles + 1;
      const int first = r.query_tiles > 1 && begin > cost ? (begin - cost) / tile_cost : 0;
      for (int query_tile = first; query_tile < r.query_tiles; query_tile++) {
        const i64 at = cost + i64(query_tile) * tile_cost;
        if (at >= end) {
          break;
        }
        if (at < begin && (!SPLIT_KV || at + r.key_tiles <= begin)) {
          continue;
        }
        visit(segment(b, r, query_tile, at));
      }
      cost += i64(r.query_tiles) * tile_cost;
    }
  }
};
