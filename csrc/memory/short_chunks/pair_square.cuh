// The products of a chunk's matrices with its tiles.
#pragma once
#include "common/ptx_async.cuh"
#include "memory/short_chunks/slab.cuh"

// The two matrices of pairs.cuh, in shared memory.
struct PairSquare {
  static constexpr int STRIDE = C + 4;  // so that neighbouring rows start in different banks
  alignas(16) float values[C][STRIDE];

  // It has arrived after cp_async_wait_all and a barrier.
  void start_loading(const float* from, int length) {
    UNROLL
    for (int turn = 0; turn < ceil_div(C * C, 4 * THREADS); turn++) {
      const int i = 4 * (turn * THREADS + threadIdx.x);
      if (i < C * C) {
        cp_async<16>(&values[i / C][i % C], from + min(i, length * C - 4), i < length * C);
      }
    }
  }

  // Each gives a thread its own piece of the product with a tile.
  Piece n_times(const Tile& tile) const { return product<EARLIER, STRICTLY, true>(tile); }
  Piece b_times(const Tile& tile) const { return product<EARLIER, OR_OWN, false>(tile); }
  Piece n_transposed_times(const Tile& tile) const { return product<LATER, STRICTLY, false>(tile); }
  Piece b_transposed_times(const Tile& tile) const { return product<LATER, OR_OWN, true>(tile); }

 private:
  enum Side { EARLIER, LATER };
  enum Diagonal { STRICTLY, OR_OWN };

  // For each token t, the sum over the tokens j on one side of it of values[t][j] * tile[j], or of
  // values[j][t] * tile[j] if BY_COLUMN. Each thread takes every fourth j for all its warp's
  // tokens, so that a warp reads a row of the tile only once.
  template <Side SIDE, Diagonal DIAGONAL, bool BY_COLUMN>
  Piece product(const Tile& tile) const {
    if (!works_by_token()) {
      return {};
    }
    const int first = own_token() / TOKENS_PER_WARP * TOKENS_PER_WARP;
    Piece sums[TOKENS_PER_WARP];
    const auto add_row = [&](int j, bool near_diagonal) {
      const Piece row = tile[j].get(own_piece());
      UNROLL
      for (int i = 0; i < TOKENS_PER_WARP; i++) {
        const int t = first + i;
        const bool counts = j == t ? DIAGONAL == OR_OWN : (j < t) == (SIDE == EARLIER);
        if (!near_diagonal || counts) {
          sums[i].add(BY_COLUMN ? values[j][t] : values[t][j], row);
        }
      }
    };
    add_row(own_token(), true);
    const int begin = SIDE == EARLIER ? 0 : first + TOKENS_PER_WARP;
    const int end = SIDE == EARLIER ? first : C;
    UNROLL_BY(2)
    for (int j = begin; j < end; j += TOKENS_PER_WARP) {
      add_row(j + own_token() % TOKENS_PER_WARP, false);
    }

    float flat[TOKENS_PER_WARP * VEC];
    UNROLL
    for (int i = 0; i < TOKENS_PER_WARP * VEC; i++) {
      flat[i] = sums[i / VEC].x[i % VEC];
    }
    ReduceScatter<TOKENS_PER_WARP * VEC, PIECES>::run(flat);
    Piece own;
    UNROLL
    for (int i = 0; i < VEC; i++) {
      own.x[i] = flat[i];
    }
    return own;
  }
};
