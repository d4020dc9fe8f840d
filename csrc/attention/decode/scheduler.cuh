// A stream-K scheduler: it divides a batch evenly among the blocks, from the lengths as they are at
// launch.
//
// A query tile is up to `tile_tokens` queries of one request. It costs its tiles of keys, and one
// more for its prologue and epilogue. Laid end to end, the query tiles are cut into equal runs, one
// for each worker. A worker has a block for each KV head, or several for a large GQA group, so that
// it reads whole pages at once. A segment is the part of a query tile that falls to one worker.
//
// With INVARIANT, a cut moves on to the end of its stretch (stretches.cuh).
#pragma once
#include "attention/requests.cuh"
#include "attention/splits.cuh"
#include "attention/stretches.cuh"

// Key tiles start at multiples of this, whatever the window.
constexpr int TILE_KEYS = 64;

// With INVARIANT, a query tile that is cut needs a slot with a part for each of its stretches. To
// bound their memory, a slot may serve several workers: a tile is then cut only if it outlasts
// them.
struct PartSlots {
  int workers, parts;  // of each
};

// Whole key tiles.
struct Stretch {
  int key_begin, key_end;
  bool is_first, is_last;  // in its segment
};

struct Segment {
  int request;
  int token;      // the query tile's first token in q
  int tokens;     // how many it has
  int position;   // of the first token among the keys
  int key_begin;  // of the keys in this segment that any of the tokens sees
  int key_end;
  int table_start;  // of the request, in a flat page table
  Splits splits;
  int part;       // where its result goes if it is split, or with INVARIANT that of stretch 0 would
  bool is_first;  // of its query tile
  bool bad;       // the request has a bad index value, and gives NaN

  int first_tile_key() const { return key_begin / TILE_KEYS * TILE_KEYS; }

  // A segment without keys has one too.
  template <class Visit>
  void for_each_stretch(Visit visit) const {
    Stretch stretch = {first_tile_key(), 0, true, false};
    NO_UNROLL
    while (!stretch.is_last) {
      stretch.key_end = min(stretch_end(stretch.key_begin), key_end);
      stretch.is_last = stretch.key_end == key_end;
      visit(stretch);
      stretch.key_begin = stretch.key_end;
      stretch.is_first = false;
    }
  }
};

struct Scheduler : Requests {
  PartSlots slots;

  // Set by `start`.
  int worker;
  int first_request;  // of this worker
  i64 total_cost;
  i64 begin;  // this worker's run, as costs
  i64 end;
  i64 cost_before;  // of all requests before `first_request`

  int worker_at(i64 cost) const { return ((cost + 1) * workers - 1) / total_cost; }

  // Decoding is spared the division.
  int query_tiles(const Request& r) const {
    return r.tokens <= tile_tokens ? r.tokens > 0 : ceil_div(r.tokens, tile_tokens);
  }

  // The most for any of the request's query tiles.
  int key_tiles(const Request& r) const {
    const int tiles =
        ceil_div(r.length, TILE_KEYS) - first_visible_key(r.length - r.tokens) / TILE_KEYS;
    return window < 0 ? tiles : min(tiles, (window + tile_tokens) / TILE_KEYS + 2);
  }

  // Each warp finds for itself where its worker starts, by a 32-way search over the requests.
  void start(int own_worker) {
    const int lane = lane_id();
    worker = own_worker;
    check_query_offsets();
    NO_UNROLL
    for (int count = requests + 1; count > 1 || !total_cost;) {
      const int per_lane = ceil_div(count, 32);
      i64 lane_cost = 0;
      NO_UNROLL
      for (int i = lane * per_lane;
           i < min(lane * per_lane + per_lane, count) && first_request + i <= requests; i++) {
        const Request r = request(first_request + i);
        lane_cost += i64(query_tiles(r)) * (key_tiles(r) + 1);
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

  Segment whole_tile(int b, const Request& r, int query_tile) const {
    const int skipped = query_tile * tile_tokens;
    const int count = min(tile_tokens, r.tokens - skipped);
    const int position = r.length - r.tokens + skipped;
    Segment segment = {b, r.token + skipped, count, position, first_visible_key(position)};
    segment.key_end = causal ? position + count : r.length;
    segment.table_start = r.table_start;
    segment.splits = {0, 1};
    segment.is_first = true;
    segment.bad = r.bad;
    return segment;
  }

  // Narrows a query tile, whose cost starts at `at`, to this worker's part. Returns whether it has
  // one.
  bool cut(Segment& segment, i64 at, int tiles) const {
    const int first_tile = max(begin - at, 0ll);
    const int end_tile = min(end - at, i64(tiles));
    segment.is_first = at >= begin;
    if (!Config::SPLIT_KV || (segment.is_first && end_tile == tiles)) {
      return segment.is_first;
    }
    if (first_tile >= tiles) {
      return false;
    }
    const int first_worker = worker_at(at);
    const int last_worker = worker_at(at + tiles - 1);
    int from = segment.first_tile_key() + first_tile * TILE_KEYS;
    int to = segment.first_tile_key() + end_tile * TILE_KEYS;
    if constexpr (Config::INVARIANT) {
      from = segment.is_first ? from : stretch_end(from - 1);
      to = stretch_end(to - 1);
      const int slot = first_worker / slots.workers;
      if (slot == last_worker / slots.workers || (segment.is_first && to >= segment.key_end)) {
        return segment.is_first;
      }
      // Slots and tokens both rise from one cut tile to the next, so either may number them.
      const int first_part = min(slot, segment.token) * slots.parts;
      const int first_stretch = stretch_number(segment.key_begin);
      segment.splits = {first_part, stretch_number(segment.key_end - 1) - first_stretch + 1};
      segment.part = first_part - first_stretch;
    } else {
      segment.splits = {first_worker, last_worker - first_worker + 1};
      segment.part = worker;
    }
    segment.key_begin = max(segment.key_begin, from);
    segment.key_end = min(segment.key_end, to);
    return !Config::INVARIANT || segment.key_begin < segment.key_end;
  }

  template <class Visit>
  void for_each_segment(Visit visit) const {
    i64 cost = cost_before;
    for (int b = first_request; b <= requests && cost < end; b++) {
      const Request r = request(b);
      const int count = query_tiles(r);
      const int tile_cost = key_tiles(r) + 1;
      const int first = count > 1 && begin > cost ? (begin - cost) / tile_cost : 0;
      for (int query_tile = first; query_tile < count; query_tile++) {
        const i64 at = cost + i64(query_tile) * tile_cost;
        if (at >= end) {
          break;
        }
        Segment segment = whole_tile(b, r, query_tile);
        if (cut(segment, at, tile_cost - 1)) {
          visit(segment);
        }
      }
      cost += i64(count) * tile_cost;
    }
  }
};
