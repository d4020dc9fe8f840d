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

// Each warp lays out its rows, and hands them to the copy engine a few at a time during the next
// tile. All at once, they would hold up the engine's loads for longer than the ring lasts.
struct Direct {
  alignas(16) Out staged[ROWS][COLUMNS + 8];
  struct alignas(16) { Out* to; int bytes; } waiting[ROWS];

  void init() {}
  // Takes the columns of one wave.
  void store(const Sums& sums, int wave, const Tile tile, const Strided<Out, 2>& out, int N, int) {
    if (wave == 0) wait_until_own_stores_have_read(), __syncwarp();
    const int row = threadIdx.x / 32 * 16 + lane_index() % 16;
    UNROLL for (int j = 0; j < COLUMNS / 8; j += 2) if (j / (WIDTH / 8) == wave) {
      unsigned pairs[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const float* x = sums[j + i / 2][i % 2];
        if constexpr (sizeof(Out) == 4) *(float2*)&staged[own_row(i % 2)][own_column(j + i / 2)] = {x[0], x[1]};
        pairs[i] = pack(Out{}, x[0], x[1]);
      }
      if constexpr (sizeof(Out) == 2) store_matrices<false>(&staged[row][j * 8 + lane_index() / 16 * 8], pairs);
    }
    if (wave + 1 < WAVES) return;
    const int count = tile.token + row < tile.token_end ? min(COLUMNS, N - tile.weight) : 0;
    if (lane_index() < 16) waiting[row] = {out.at(tile.out_batch(), tile.token + row) + tile.weight, count * int(sizeof(Out))};
    fence_async_proxy(), __syncwarp();
  }
  // Sends the rows that are due in this one of `steps`.
  void drain(int step, int steps) {
    const int each = steps >= SPREAD ? 16 / SPREAD : steps >= 8 ? 2 : steps >= 4 ? 4 : steps >= 2 ? 8 : 16;
    if (step >= 16 || step * each >= 16) return;
    const int row = threadIdx.x / 32 * 16 + step * each + lane_index();
    if (lane_index() < each && waiting[row].bytes) store_bulk<ACCUMULATE>(waiting[row].to, staged[row], waiting[row].bytes);
    __syncwarp();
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
  void drain(int, int) {}
  void finish(int lap) { read.wait(~lap % 2u); }  // a block's shared memory ends with it
};

using Store = Choice<SWAP || (SPLIT > 1), Exchange, Direct>;
