// How schedule.cu goes through a batch: by bands of up to BAND_TILES query tiles of one request,
// each taken by that many lanes, an octet.
#pragma once
#include "attention/prefill/longest_first.cuh"
#include "attention/requests.cuh"

constexpr int WARPS = 32;
constexpr int OCTETS = 32 / BAND_TILES;  // in a warp

struct KeyRange {
  int begin, end;

  int tiles() const { return ceil_div(unsigned(end - begin), Config::TILE_KEYS); }
};

// Of the tokens from `first` on, counted within their request.
inline KeyRange visible_keys(const Requests& batch, const Request& r, int first, int tokens) {
  const int position = r.length - r.tokens + first;
  return {batch.first_visible_key(position), batch.causal ? max(position + tokens, 0) : r.length};
}

// Request b's bands are numbered from b + (its first token) / (a band's tokens). That needs no sum
// over the requests before it, and leaves some numbers empty.
inline int band_numbers(const Batch& batch) {
  return batch.requests + unsigned(batch.tokens) / (BAND_TILES * batch.tile_tokens) + 1;
}

struct Band {
  int request;
  Request of;
  int first;  // token, within the request
  int tokens;
  int query_tiles;
  int key_tiles;  // of its last query tile, which has about the most

  Band(const Requests& batch, int number) {
    const unsigned most_tokens = BAND_TILES * batch.tile_tokens;
    request = 0;
    NO_UNROLL
    for (int step = 1 << (31 - __clz(batch.requests | 1)); step; step /= 2) {
      const int b = request + step;
      if (b <= min(batch.requests, number) &&
          batch.first_token(b) < i64(number - b + 1) * most_tokens) {
        request = b;
      }
    }
    of = batch.request(request);
    first = min(i64(number - request - of.token / most_tokens) * most_tokens, i64(of.tokens));
    tokens = min(int(most_tokens), of.tokens - first);
    query_tiles = ceil_div(unsigned(tokens), unsigned(batch.tile_tokens));
    const int last = min(batch.tile_tokens, tokens);
    key_tiles = tokens ? visible_keys(batch, of, first + tokens - last, last).tiles() : 0;
  }

  // So that none has more than `limit` key tiles.
  int splits(unsigned limit) const { return max(int(ceil_div(unsigned(key_tiles), limit)), 1); }
};

// This octet's bands. Most batches have one for each, which is kept from pass to pass.
struct OwnBands {
  const Requests& batch;
  int numbers;
  Band band;

  OwnBands(const Requests& batch, int numbers)
      : batch(batch), numbers(numbers), band(batch, threadIdx.x / BAND_TILES) {}

  // All lanes of a warp call visit(band) together. Some bands are empty.
  template <class Visit>
  void for_each(Visit visit) {
    const int in_warp = lane_id() / BAND_TILES;
    NO_UNROLL
    for (int first = threadIdx.x / 32 * OCTETS; first < numbers; first += WARPS * OCTETS) {
      if (numbers > WARPS * OCTETS) {
        band = Band(batch, first + in_warp);
      }
      visit(band);
    }
  }
};
