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
  int unmasked_begin;  // the turns in which every row sees a whole tile
  int unmasked_end;

  KeyRangeTiles(const Work& work, const Heads& heads, int window)
      : work(work), heads(heads), window(window), count(work.key_tiles()) {
    const int begin = work.first_tile_key();
    const unsigned seen_by_all_from = max(work.position + work.tokens - 1 - window - begin, 0);
    const unsigned seen_by_all_to = max(min(work.position + 1, work.key_end) - begin, 0);
    const int first = ceil_div(seen_by_all_from, Config::TILE_KEYS);
    const int end = seen_by_all_to / Config::TILE_KEYS;
    unmasked_begin = FROM_LAST_TILE ? count - end : first;
    unmasked_end = FROM_LAST_TILE ? count - first : end;
  }

  bool needs_mask(int tile) const { return tile < unmasked_begin || tile >= unmasked_end; }

  unsigned visible_keys(int tile, unsigned row) const {
    const int position = work.position + row / heads.per_block;
    const int first_key = work.first_key_of(tile);
    return keys_before(min(position + 1, work.key_end) - first_key) &
           ~keys_before(max(position - window, 0) - first_key);
  }

  bool starts_short() const {
    return shfl(work.key_end - work.first_key_of(0), 0) <= Config::TILE_KEYS / 2;
  }

  // Keys past the end are loaded as zeros.
  static constexpr unsigned live_halves(int) { return 0b11; }
};
