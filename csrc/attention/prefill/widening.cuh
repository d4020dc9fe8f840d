// Which requests have their e4m3 keys and values widened to 16 bits beforehand (widen.cu), and
// where those then lie. Each query token brings room for the same number of keys, so no sum is
// needed.
#pragma once
#include "attention/requests.cuh"

// As `Widening` in attention/widening.py. With zeros, none is widened.
struct Widening {
  int keys_per_token;
  int min_tokens;  // of a request. Fewer do not read a key often enough to repay it.

  static int first_key(const Requests& batch, const Request& r) {
    return batch.first_visible_key(r.length - r.tokens);
  }

  bool takes(const Requests& batch, const Request& r) const {
    const int keys = r.length - first_key(batch, r);
    return r.tokens >= min_tokens && keys > 0 && keys <= i64(keys_per_token) * r.tokens;
  }

  int row_of(const Requests& batch, const Request& r, int key) const {
    return keys_per_token * r.token + (key - first_key(batch, r));
  }
};
