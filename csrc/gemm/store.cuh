// The two ways in which a tile's sums reach the output, both through shared memory.
// Macros: those of schedule.cuh; Out; ACCUMULATE; SWAP; GROUPS; WIDTH, WAVES; PIECES.
#pragma once
#include <ptx_bulk.cuh>

#include "gemm/schedule.cuh"
#include "pipeline.cuh"

constexpr int ROWS = 64 * GROUPS, COLUMNS = WIDTH * WAVES;

// A lane's sums: for each 8 columns, two neighbouring ones in each of two rows.
using Sums = float[COLUMNS / 8][2][2];
inline int own_row(int half) { return threadIdx.x / 32 * 16 + lane_index() / 4 + half * 8; }
inline int own_column(int j) { return j * 8 + lane_index() % 4 * 2; }

// Each warp hands its rows to the copy engine, in PIECES turns, and goes on to its next tile.
struct Direct {
  static constexpr int SPAN = COLUMNS / PIECES;
  alignas(16) Out staged[ROWS][SPAN + 8];

  void init() {}
  // Takes the columns of one wave.
  void store(const Sums& sums, int wave, const Tile tile, const Strided<Out, 2>& out, int N, int) {
    UNROLL for (int j = 0; j < COLUMNS / 8; j++) if (j / (WIDTH / 8) == wave) {
      const int within = j % (SPAN / 8), first = tile.weight + (j - within) * 8, row = threadIdx.x / 32 * 16 + lane_index();
      if (within == 0) wait_until_own_stores_have_read(), __syncwarp();
      UNROLL for (int half = 0; half < 2; half++) {
        const float* x = sums[j][half];
        Out* to = &staged[own_row(half)][own_column(within)];
        if constexpr (sizeof(Out) == 4) *(float2*)to = {x[0], x[1]};
        else *(unsigned*)to = pack(Out{}, x[0], x[1]);
      }
      if (within + 1 < SPAN / 8) continue;
      fence_async_proxy(), __syncwarp();
      if (lane_index() < 16 && tile.token + row < tile.token_end && first < N)
        store_bulk<ACCUMULATE>(out.at(tile.out_batch(), tile.token + row) + first, staged[row], min(SPAN, N - first) * sizeof(Out));
    }
  }
  void finish(int) { wait_until_own_stores_have_read(); }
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
  // `lap` counts the tiles stored before, from -1 when there is none to store.
  void store(const Sums& sums, int, const Tile tile, const Strided<Out, 2>& out, int N, int lap) {
    if (lap < 0) return;
    read.wait(~lap % 2u);
    UNROLL for (int j = 0; j < COLUMNS / 8; j++) UNROLL for (int half = 0; half < 2; half++) {
      const float* x = sums[j][half];
      if constexpr (SWAP) staged[own_column(j)][own_row(half)] = x[0], staged[own_column(j) + 1][own_row(half)] = x[1];
      else *(float2*)&staged[own_row(half)][own_column(j)] = {x[0], x[1]};
    }
    if constexpr (SPLIT > 1) release_to_cluster();
    tell_all(written), written.wait(lap % 2);
    if constexpr (SPLIT > 1) acquire_from_cluster();

    constexpr int ADDERS = 128 * GROUPS * SPLIT, TURNS = (TOKENS * WEIGHTS / 4 - 1) / ADDERS + 1;
    const auto token_of = [](int turn) { return (turn * ADDERS + blockIdx.x % SPLIT * 128 * GROUPS + threadIdx.x) / (WEIGHTS / 4); };
    const auto weight_of = [](int turn) { return (turn * ADDERS + blockIdx.x % SPLIT * 128 * GROUPS + threadIdx.x) % (WEIGHTS / 4) * 4; };
    const auto live = [&](int turn) { return int(token_of(turn)) < min(TOKENS, tile.token_end - tile.token) && tile.weight + weight_of(turn) < N; };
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
  void finish(int lap) { read.wait(~lap % 2u); }  // a block's shared memory ends with it
};

using Store = Choice<SWAP || (SPLIT > 1), Exchange, Direct>;
