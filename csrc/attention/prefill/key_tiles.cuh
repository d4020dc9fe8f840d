// The key tiles of a work item, as paged attention supplies them to the main loop: a range of keys,
// under a causal mask and a window.
#pragma once
#include "attention/heads.cuh"
#include "attention/prefill/paged_block.cuh"
#include "common/attention/softmax.cuh"

struct KeyRangeTiles {
  const Work& work;
  const Heads& heads;
  int window;  // more than any length if there is none
  int count;
  int unmasked_begin;  // the tiles that every row sees whole
  int unmasked_end;

  KeyRangeTiles(const Work& work, const Heads& heads, int window)
      : work(work), heads(heads), window(window) {
    const int seen_by_all_from =
        max(work.position + work.tokens - 1 - window - work.first_tile_key(), 0);
    const int seen_by_all_to = max(min(work.position + 1, work.key_end) - work.first_tile_key(), 0);
    count = ceil_div(unsigned(work.key_end - work.first_tile_key()), Config::TILE_KEYS);
    unmasked_begin = ceil_div(unsigned(seen_by_all_from), Config::TILE_KEYS);
    unmasked_end = unsigned(seen_by_all_to) / Config::TILE_KEYS;
  }

  bool needs_mask(int tile) const { return tile < unmasked_begin || tile >= unmasked_end; }

  unsigned visible_keys(int tile, unsigned row) const {
    const int position = work.position + row / heads.per_block;
    const int first_key = work.first_tile_key() + tile * Config::TILE_KEYS;
    return keys_before(min(position + 1, work.key_end) - first_key) &
           ~keys_before(max(position - window, 0) - first_key);
  }

  // Keys past the end are loaded as zeros.
  static constexpr unsigned live_halves(int) { return 0b11; }
};
