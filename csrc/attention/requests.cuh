// A batch's requests as the kernels read them, from the lengths and offsets as they are at launch.
// Every index value is checked here, but for the pages themselves.
#pragma once
#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr i64 MAX_KEYS = 1ll << 30;

// A query tile is up to `tile_tokens` queries of one request. `table_size` is the page table's last
// size. A `window` of -1 is none.
struct Batch {
  int requests, tokens, max_queries, tile_tokens, workers, page_size, table_size, causal, window;
};

struct Request {
  int token;  // its first in q
  int tokens;
  int length;       // 0 if it is bad
  int table_start;  // in a flat page table
  bool bad;         // it has a bad index value, and gives NaN
};

struct Requests : Batch {
  Strided<const Config::Length, 1> lengths;
  Strided<const Config::PageOffset, 1> page_offsets;
  Strided<const Config::QueryOffset, 1> query_offsets;
  bool bad_offsets;

  // Starts request b's numbers into L2, which a kernel may do before pdl_wait().
  void prefetch(int b) const {
    if (b < requests) {
      prefetch_to_l2(lengths.at(b));
    }
    if (b <= requests && page_offsets.data) {
      prefetch_to_l2(page_offsets.at(b));
    }
    if (b <= requests && query_offsets.data) {
      prefetch_to_l2(query_offsets.at(b));
    }
  }

  // Every warp calls this before `request`.
  void check_query_offsets() {
    if (!query_offsets.data) {
      return;
    }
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

  int first_token(int b) const { return query_offsets.data ? query_offsets(b) : b; }

  // One past the last request stands for the padding tokens, or for all if their offsets are bad.
  Request request(int b) const {
    Request r = {b, b < requests, 0, 0, bad_offsets};
    if (query_offsets.data) {
      r.token = bad_offsets ? 0 : query_offsets(b);
      r.tokens = (b < requests ? query_offsets(b + 1) : tokens) - r.token;
    }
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
    r.length = r.bad ? 0 : length;
    return r;
  }

  int first_visible_key(int position) const {
    return window < 0 || position < window ? 0 : position - window;
  }
};
