// How heads lie in the rows of a query tile. A row is one query head of one token, and a tile's
// rows all belong to one KV head (GQA).
#pragma once
#include "common/base.cuh"

// `group` is the query heads of each KV head, of which a tile takes `per_block` for each token.
struct Heads {
  int kv, group, per_block, key_size, value_size;

  int blocks_per_kv_head() const { return ceil_div(group, per_block); }
};

// The token and query head of one row. Those that only fill the tile are not live.
struct QueryRow {
  int token;
  int head;
  bool live;

  // `first_head` is the tile's, within its group.
  QueryRow(const Heads& heads, int kv_head, int first_head, int first_token, int tokens,
           unsigned row) {
    const unsigned token_in_tile = row / heads.per_block;
    const unsigned head_in_group = first_head + row % heads.per_block;
    token = first_token + token_in_tile;
    head = kv_head * heads.group + head_in_group;
    live = token_in_tile < tokens && head_in_group < heads.group;
  }
};

// Read in place of the keys of a page that does not exist: all bits set is NaN in every type.
template <int BYTES>
struct alignas(16) NanRow {
  unsigned words[BYTES / 4];

  constexpr NanRow() : words() {
    for (unsigned& word : words) {
      word = ~0u;
    }
  }
};
