// What the producer and the consumers of one block of decode.cu share.
//
// A consumer warpgroup has ROWS rows of the query tile (heads.cuh).
#pragma once
#include "attention/decode/mma.cuh"
#include "attention/decode/scheduler.cuh"
#include "attention/heads.cuh"

// A key or a value spans this many tiles of 128 bytes.
constexpr int K_TILES = ceil_div(Config::K_BLOCKS * int(sizeof(Config::Cache)), 2);
constexpr int V_TILES = ceil_div(Config::V_BLOCKS * int(sizeof(Config::Cache)), 2);
constexpr int BLOCK_ROWS = Config::ROWS * Config::CONSUMERS;

// Where a row goes after a stretch, and how that stretch joins it.
struct alignas(16) Destination {
  void* row;
  Fold fold;
};

// For reductions across the warps of a consumer: a value for each warp and row.
struct RowExchange {
  float of_warp[4][Config::ROWS];
  float maximum[Config::ROWS];
};

struct SharedStorage {
  SwizzledTile<TILE_KEYS> kv[Config::STAGES][const_max(K_TILES, V_TILES)];  // K and V take turns
  SwizzledTile<Config::ROWS> q[Config::CONSUMERS][Config::K_BLOCKS];
  SwizzledTile<BLOCK_ROWS> p;
  Destination destinations[BLOCK_ROWS];
  RowExchange exchange[Config::CONSUMERS];
  float rescale_factors[BLOCK_ROWS];  // in the epilogue, the normalisers
  Pipeline<Config::STAGES> pipeline;
};

// This block's place in the grid.
struct BlockPlace {
  int worker;
  int kv_head;
  int first_head;  // within the GQA group

  explicit BlockPlace(const Heads& heads) {
    const int blocks_per_head = heads.blocks_per_kv_head();
    const int blocks_per_worker = heads.kv * blocks_per_head;
    worker = blockIdx.x / blocks_per_worker;
    kv_head = blockIdx.x % blocks_per_worker / blocks_per_head;
    first_head = blockIdx.x % blocks_per_head * heads.per_block;
  }
};

// Eight threads copy `bytes` of a row across TILES tiles, and fill the rest with zeros.
template <int TILES, int COPY_SIZE, int HEIGHT>
void copy_row(SwizzledTile<HEIGHT>* to, int row, const void* from, int bytes) {
  UNROLL
  for (int tile = 0; tile < TILES; tile++) {
    UNROLL
    for (int part = 0; part < 128; part += 8 * COPY_SIZE) {
      const int at = part + threadIdx.x % 8 * COPY_SIZE;
      cp_async<COPY_SIZE>(to[tile].at(row, at), (const char*)from + at + tile * 128,
                          at + tile * 128 < bytes);
    }
  }
}
