// The two ways in which a tile's sums reach the output, both through shared memory.
// Macros: those of schedule.cuh; Out; ACCUMULATE; SWAP; GROUPS; WIDTH, WAVES.
#pragma once
#include <ptx_bulk.cuh>

#include "gemm/schedule.cuh"
#include "pipeline.cuh"

constexpr int ROWS = 64 * GROUPS, COLUMNS = WIDTH * WAVES;

// A lane's sums: for each 8 columns, two neighbouring ones in each of two rows.
using Sums = float[COLUMNS / 8][2][2];
inline int own_row(int half) { return threadIdx.x / 32 * 16 + lane_index() / 4 + half * 8; }
inline int own_column(int j) { return j * 8 + lane_index() % 4 * 2; }

// A warpgroup lays out its rows and goes on. A spare warp hands them to the copy engine a few at a
// time: all at once, they would hold up the engine's loads for longer than the ring lasts.
struct Direct {
  alignas(16) Out staged[ROWS][COLUMNS + 8];
  struct { Tile tile; Barrier written, read; } of_group[GROUPS];

  void init() {
    for (auto& own : of_group) own.written.init(4), own.read.init(1);
  }
  // `lap` counts the tiles stored before, modulo 2.
  void store(const Sums& sums, const Tile& tile, const Strided<Out, 2>&, int, int lap) {
    of_group[threadIdx.x / 128].read.wait(lap ^ 1);
    UNROLL for (int j = 0; j < COLUMNS / 8; j += 2) {
      unsigned pairs[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const float* x = sums[j + i / 2][i % 2];
        if constexpr (sizeof(Out) == 4) *(float2*)&staged[own_row(i % 2)][own_column(j + i / 2)] = {x[0], x[1]};
        pairs[i] = pack(Out{}, x[0], x[1]);
      }
      if constexpr (sizeof(Out) == 2)
        store_matrices<false>(&staged[threadIdx.x / 32 * 16 + lane_index() % 16][j * 8 + lane_index() / 16 * 8], pairs);
    }
    hand_over(tile);
  }
  void finish(const Tile& end, int lap) { of_group[threadIdx.x / 128].read.wait(lap ^ 1), hand_over(end); }
  void hand_over(const Tile& tile) {
    auto& own = of_group[threadIdx.x / 128];
    if (threadIdx.x % 128 == 0) own.tile = tile;
    __syncwarp();
    if (lane_index() == 0) own.written.arrive();
  }

  // The spare warp's whole work.
  void send(int group, const Strided<Out, 2>& out, int N) {
    auto& own = of_group[group];
    for (int lap = 0; own.written.wait(lap), from_lane(own.tile.steps, 0) >= 0; lap ^= 1) {
      const Tile tile = own.tile;
      const int first = tile.token + group * 64, rows = from_lane(min(64, tile.token_end - first), 0);
      const int bytes = from_lane(min(COLUMNS, N - tile.weight), 0) * sizeof(Out),
          together = from_lane(tile.is_last ? 64 : tile.steps < 8 ? 16 : 8, 0);
      Out* to = from_lane(out.at(tile.out_batch(), first) + tile.weight, 0);
      fence_async_proxy();
      if (is_elected()) {
        NO_UNROLL for (int top = 0; top < rows; top += together) {
          const Out* from = staged[group * 64 + top];
          _Pragma("unroll 4") for (int left = min(together, rows - top); left; left--, to += out.strides[1],
              from += COLUMNS + 8)
            store_bulk<ACCUMULATE>(to, from, bytes);
          wait_until_own_stores_have_read();
        }
        own.read.arrive();
      }
      __syncwarp();
    }
  }
};

// The sums are laid out by token. Each block of the cluster then adds up a share of all the blocks'
// tiles, in the order of K.
struct Exchange {
  alignas(16) float staged[TOKENS][WEIGHTS + (SWAP ? 4 : 8)];
  Barrier written, read;

  void init() { written.init(4 * GROUPS * SPLIT), read.init(4 * GROUPS * SPLIT); }
  void tell_all(Barrier& barrier) {
    __syncwarp();
    if (lane_index() < SPLIT) arrive_in_block(barrier, lane_index());
  }
  void store(const Sums& sums, const Tile& tile, const Strided<Out, 2>& out, int N, int lap) {
    read.wait(lap ^ 1);
    UNROLL for (int j = 0; j < COLUMNS / 8; j++) UNROLL for (int half = 0; half < 2; half++) {
      const float* x = sums[j][half];
      if constexpr (SWAP) staged[own_column(j)][own_row(half)] = x[0], staged[own_column(j) + 1][own_row(half)] = x[1];
      else *(float2*)&staged[own_row(half)][own_column(j)] = {x[0], x[1]};
    }
    if constexpr (SPLIT > 1) release_to_cluster();
    tell_all(written), written.wait(lap);
    if constexpr (SPLIT > 1) acquire_from_cluster();

    constexpr int ADDERS = 128 * GROUPS * SPLIT, TURNS = (TOKENS * WEIGHTS / 4 - 1) / ADDERS + 1;
    const auto token_of = [](int turn) {
      return (turn * ADDERS + blockIdx.x % SPLIT * 128 * GROUPS + threadIdx.x) / (WEIGHTS / 4);
    };
    const auto weight_of = [](int turn) {
      return (turn * ADDERS + blockIdx.x % SPLIT * 128 * GROUPS + threadIdx.x) % (WEIGHTS / 4) * 4;
    };
    const auto live = [&](int turn) {
      return int(token_of(turn)) < min(TOKENS, tile.token_end - tile.token) && tile.weight + weight_of(turn) < N;
    };
    float parts[TURNS][SPLIT][4] = {};
    UNROLL for (int turn = 0; turn < TURNS; turn++) UNROLL for (int rank = 0; rank < SPLIT; rank++)
      if (live(turn)) load_from_block(parts[turn][rank], &staged[token_of(turn)][weight_of(turn)], rank);
    UNROLL for (int turn = 0; turn < TURNS; turn++) if (live(turn)) {
      Out* to = out.at(tile.out_batch(), tile.token + token_of(turn)) + tile.weight + weight_of(turn);
      Vec<Out, 4> before;
      if constexpr (ACCUMULATE) before.load_once(to);
      float* x = parts[turn][0];
      UNROLL for (int c = 0; c < 4; c++) {
        UNROLL for (int rank = 1; rank < SPLIT; rank++) x[c] += parts[turn][rank][c];
        if constexpr (ACCUMULATE) x[c] += before[c];
      }
      Vec<Out, 4>::store(to, x);
    }
    tell_all(read);
  }
  void send(int, const Strided<Out, 2>&, int) {}
  void finish(const Tile&, int lap) { read.wait(lap ^ 1); }  // a block's shared memory ends with it
};

using Store = Choice<SWAP || (SPLIT > 1), Exchange, Direct>;
