// What schedule.cu passes to the prefill kernels. attention/portable.py reads the same fields.
#pragma once
#include "attention/heads.cuh"
#include "common/ptx.cuh"

// One query tile, over some of its keys. The kernels take it once for each block of heads.
struct alignas(16) TileWork {
  int request;
  int table_start;  // of the request, in a flat page table
  int token;        // the tile's first in q
  int tokens;       // how many it has

  int position;  // the last key that its first token sees, were the keys not split
  int bad;       // whether the request has a bad index value, and gives NaN
  int key_begin;
  int key_end;

  int splits;       // into how many parts the tile's keys are cut
  int split;        // which of them this is
  int first_part;   // with splits, token i leaves its result in row first_part + i * splits + split
  int widened_row;  // of `key_begin` in what widen.cu has left, or negative
};

// Blocks take items in order, the first of them by their own number.
struct WorkQueue {
  int tiles;
  unsigned next;  // item
};

// A band is this many neighbours in the list, which are mostly neighbours in a request too. One
// head's tiles of a band are consecutive items, so they run together and share their keys in L2.
constexpr int BAND_TILES = 8;
// Wider bands share more, but blur the order of lengths. That matters only near the list's end.
constexpr int WIDE_BAND_TILES = 32;
constexpr int TILES_NEAR_END = 128;

// Which tile and which heads an item has.
struct ItemPlace {
  int tile;
  int kv_head;
  int first_head;  // within the GQA group

  ItemPlace(const Heads& heads, int tiles, unsigned item) {
    const unsigned blocks = heads.blocks_per_kv_head();
    const unsigned in_wide_bands = max(tiles - TILES_NEAR_END, 0) & -WIDE_BAND_TILES;
    const int width = item < in_wide_bands * heads.kv * blocks ? WIDE_BAND_TILES : BAND_TILES;
    const unsigned items_per_band = width * heads.kv * blocks;
    const int first_tile = item / items_per_band * width;
    const unsigned band_tiles = min(width, tiles - first_tile);
    const unsigned head_block = item % items_per_band / band_tiles;
    tile = first_tile + item % items_per_band % band_tiles;
    kv_head = head_block / blocks;
    first_head = head_block % blocks * heads.per_block;
  }
};
