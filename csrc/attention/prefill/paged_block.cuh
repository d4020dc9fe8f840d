// A block (block.cuh) whose keys come from a paged cache.
#pragma once
#include "attention/prefill/work.cuh"

// The last tile of keys is often short, and is the one with a causal mask. Taken first, it falls to
// the one step of the main loop that overlaps nothing. But decoding's bits need decoding's order.
constexpr bool FROM_LAST_TILE = !Config::INVARIANT;

// A work item. One without tokens tells the consumers that none is left.
struct Work : TileWork {
  int kv_head;
  int first_head;  // within the GQA group

  // With INVARIANT, key tiles start where decoding's do, whatever the window.
  int first_tile_key() const {
    const bool moves_back = Config::INVARIANT && key_begin < key_end;
    return moves_back ? key_begin - unsigned(key_begin) % Config::TILE_KEYS : key_begin;
  }

  int key_tiles() const {
    return ceil_div(unsigned(key_end - first_tile_key()), Config::TILE_KEYS);
  }

  // Of the tile that is taken in this turn.
  int first_key_of(int turn) const {
    return first_tile_key() + (FROM_LAST_TILE ? key_tiles() - 1 - turn : turn) * Config::TILE_KEYS;
  }

  bool needs(unsigned key) const { return key - key_begin < unsigned(key_end - key_begin); }
};

struct ProducerStorage {
  alignas(16) const
      void* row_sources[4][const_max(Config::TILE_KEYS, 64) / 4];  // for each of its warps
};
constexpr int WORK_READING_PRODUCER_WARPS = 4;
constexpr int PRODUCER_ARRIVALS = 128;
constexpr bool KEEPS_TOTALS = Config::INVARIANT;

#include "common/attention/block.cuh"
