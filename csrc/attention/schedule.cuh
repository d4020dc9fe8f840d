// Divides a batch among the blocks, from its lengths as they are at launch.
//
// An item is up to `item_tokens` queries of one request. It costs its tiles of keys, and one more
// for starting and ending it. Laid end to end, the items are cut into equal runs, one for each
// team. A team has a block for each KV head, or several for a large group of query heads, so that
// it reads whole pages at once. A segment is the part of an item that falls to one team.
//
// Macros: Length, PageOffset, QueryOffset; WHOLE (cut no item: its bits then depend on it alone).
#pragma once
#include "attention/route.cuh"
#include "common.cuh"

constexpr int KEYS = 64;  // in a tile. Tiles start at multiples of it, whatever the window.

struct Options { int requests, tokens, max_queries, item_tokens, teams, page_size, table_size, causal, window; };

struct Segment {
  int request, token, tokens;  // the item's first token in q, and how many it has
  int position;                // of that token among the keys
  int key_begin, key_end;      // what any of the tokens sees in this segment
  i64 table_start;             // of the request, in a flat page table
  Route route;
  bool bad;
};

struct Schedule : Options {
  Strided<const Length, 1> lengths;
  Strided<const PageOffset, 1> page_offsets;
  Strided<const QueryOffset, 1> query_offsets;
  bool disordered;
  int first_request;
  i64 total, begin, end, first_cost;  // first_cost: of all requests before first_request

  struct Request { int token, tokens, length, items, tiles; i64 table_start; bool bad; };

  int first_visible(int position) const { return window < 0 || position < window ? 0 : position - window; }

  int team_at(i64 cost) const { return ((cost + 1) * teams - 1) / total; }

  // One past the last request stands for the padding tokens, or for all if their offsets are bad.
  Request request(int b) const {
    Request r = {b, b < requests};
    if (query_offsets.data) {
      r.token = disordered ? 0 : query_offsets(b);
      r.tokens = (b < requests ? query_offsets(b + 1) : tokens) - r.token;
    }
    r.bad = disordered, r.items = r.tokens <= item_tokens ? r.tokens > 0 : (r.tokens - 1) / item_tokens + 1;
    if (b == requests) return r;
    const i64 length = lengths(b);
    i64 pages = table_size;
    if (page_offsets.data) {
      const i64 start = page_offsets(b), end = page_offsets(b + 1);
      r.table_start = start, pages = start < 0 || end > table_size || end < start ? 0 : end - start;
    }
    r.bad = length < 0 || length > min(pages * page_size, 1ll << 30) || r.tokens > max_queries;
    if (r.bad || !length) return r;
    r.length = length;
    r.tiles = (r.length - 1) / KEYS + 1 - first_visible(r.length - r.tokens) / KEYS;
    if (window >= 0) r.tiles = min(r.tiles, (window + item_tokens) / KEYS + 2);
    return r;
  }

  // Each warp finds for itself where its team starts, narrowing the requests down 32-fold at a time.
  void start(int team) {
    const int lane = lane_index();
    if (query_offsets.data) {
      bool bad = query_offsets(0) != 0 || query_offsets(requests) > tokens;
      NO_UNROLL for (int b = lane; b < requests; b += 32) bad |= query_offsets(b + 1) < query_offsets(b);
      if (ballot(bad)) disordered = true, requests = 0;
    }
    NO_UNROLL for (int count = requests + 1; count > 1 || !total;) {
      const int span = (count + 31) / 32;
      i64 own = 0, sum = 0;
      NO_UNROLL for (int i = lane * span; i < min(lane * span + span, count) && first_request + i <= requests; i++) {
        const Request r = request(first_request + i);
        own += i64(r.items) * (r.tiles + 1);
      }
      const i64 reached = first_cost + running_sum(own, false, sum);
      if (!total) {
        total = max(sum, 1ll), teams = min(total, i64(teams));  // so that no run is empty
        begin = total * team / teams, end = total * (team + 1) / teams;
      }
      const int found = __ffs(ballot(reached > begin || lane == 31)) - 1;
      first_cost = from_lane(reached - own, found), first_request += found * span, count = span;
    }
  }

  template <class Visit> void for_each_segment(Visit visit) const {
    i64 cost = first_cost;
    for (int b = first_request; b <= requests && cost < end; b++) {
      const Request r = request(b);
      const int step = r.tiles + 1;
      for (int item = r.items > 1 && begin > cost ? (begin - cost) / step : 0; item < r.items; item++) {
        const i64 at = cost + i64(item) * step;
        if (at >= end) break;
        if (at < begin && (WHOLE || at + r.tiles <= begin)) continue;
        const int low = max(begin - at, 0ll), high = WHOLE ? r.tiles : min(end - at, i64(r.tiles));
        const int skipped = item * item_tokens, count = min(item_tokens, r.tokens - skipped);
        const int position = r.length - r.tokens + skipped, first = first_visible(position);
        Route route = {0, 1};
        if (low > 0 || high < r.tiles)
          route.first = team_at(at), route.count = team_at(at + r.tiles - 1) - route.first + 1;
        visit(Segment{b, r.token + skipped, count, position, max(first, (first / KEYS + low) * KEYS),
                      min(causal ? position + count : r.length, (first / KEYS + high) * KEYS), r.table_start, route,
                          r.bad});
      }
      cost += i64(r.items) * step;
    }
  }
};
