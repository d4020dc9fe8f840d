// Tiles of 64 x 64, in shared memory and in a warpgroup's registers, and their products.
// It takes the type Element from the kernel's Config.
#pragma once
#include "common/pipeline.cuh"
#include "common/store_rows.cuh"

using Element = Config::Element;
constexpr int TILE = 64;
constexpr int WARPGROUP = 128;
constexpr int PIECE = 8;  // elements in 16 bytes
constexpr int BANDS = 4;  // of 16 rows or columns. A warp has one band of rows.
using Tile = SwizzledTile<TILE>;

inline int thread_in_warpgroup() { return threadIdx.x % WARPGROUP; }
inline int own_band() { return thread_in_warpgroup() / 32; }

// A tile whose rows are cut into pieces, with the same piece of all the rows together. Scratch that
// is made in accumulators has this layout in global memory too. A warp then stores a register as
// one whole line, and a triangle's zeros can be left out with no gap.
struct alignas(1024) PiecedTile {
  Element pieces[TILE / PIECE][TILE][PIECE];

  // A warpgroup starts to copy it from pieces that are `stride` apart. It leaves zeros wherever
  // `is_wanted(row, piece)` does not hold.
  template <class IsWanted>
  void load(const Element* first, i64 stride, IsWanted is_wanted) {
    const int row = thread_in_warpgroup() % TILE, own = thread_in_warpgroup() / TILE;
    const Element* from = first + own * stride + row * PIECE;
    UNROLL
    for (int i = 0; i < TILE / PIECE; i += 2, from += 2 * stride) {
      cp_async<16>(pieces[own + i][row], from, is_wanted(row, own + i));
    }
  }
};

// An accumulator, and where a thread's sum number i lies in it.
using Sums = float[32];
inline int half_of(int i) { return i / 2 % 2; }
inline int own_row(int half) { return 16 * own_band() + lane_id() / 4 + 8 * half; }
inline int own_column(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// Of 64 floats in shared memory, the one for the column of sum number i.
inline float at_column(const float* values, int i) {
  const float2 pair = *(const float2*)(values + own_column(i - i % 2));
  return i % 2 ? pair.y : pair.x;
}

// The address that a lane gives to ldmatrix and stmatrix, for a square of 16 x 16.
inline void* in_square(Tile& tile, int row_band, int column_band) {
  return tile.at(16 * row_band + lane_id() % 16, 32 * column_band + lane_id() / 16 * 16);
}

// The same where the registers hold the tile's transpose.
inline void* in_transposed_square(Tile& tile, int row_band, int column_band) {
  const int row = 16 * column_band + lane_id() % 8 + lane_id() / 16 * 8;
  return tile.at(row, 32 * row_band + lane_id() / 8 % 2 * 16);
}

// A tile in registers, rounded. Its element i stands where sum number i does.
struct Operand {
  unsigned words[BANDS][4];

  float operator[](int i) const { return unpack<Element>(words[i / 8][i / 2 % 4], i % 2); }

  template <class Value>
  static Operand of(Value value) {
    Operand rounded;
    UNROLL
    for (int i = 0; i < 32; i += 2) {
      rounded.words[i / 8][i / 2 % 4] = pack<Element>(value(i), value(i + 1));
    }
    return rounded;
  }

  static Operand rounded(const Sums& sums) {
    return of([&](int i) { return sums[i]; });
  }

  static Operand load_transposed(Tile& tile) {
    Operand loaded;
    UNROLL
    for (int band = 0; band < BANDS; band++) {
      ldmatrix<4, true>(loaded.words[band], in_transposed_square(tile, own_band(), band));
    }
    return loaded;
  }

  template <bool TRANSPOSE>
  void store(Tile& tile) const {
    UNROLL
    for (int band = 0; band < BANDS; band++) {
      const auto address = TRANSPOSE ? in_transposed_square : in_square;
      stmatrix<TRANSPOSE>(address(tile, own_band(), band), words[band]);
    }
  }
};

inline void fence_operand(Operand& x) {
  UNROLL
  for (int i = 0; i < 4 * BANDS; i++) {
    fence_operand((int&)x.words[i / 4][i % 4]);
  }
}

// These stand before a batch of products, and after the wait for one. They name its registers.
template <class... Registers>
void begin_products(Registers&... registers) {
  (fence_operand(registers), ...);
  wgmma_fence();
}

template <int PENDING = 0, class... Registers>
void finish_products(Registers&... registers) {
  wgmma_wait<PENDING>();
  (fence_operand(registers), ...);
}

// How a tile enters a product.
enum Form { AS_IS, TRANSPOSED };

// What moves a descriptor on by 16 terms of the sum, which lie along a tile's rows or down it.
constexpr int ALONG = 32 / 16, DOWN = 16 * 128 / 16;

// Starts sums = a @ b, or with `add` sums += a @ b.
template <Form B>
void multiply(Sums& sums, const Operand& a, Tile& b, bool add = true) {
  const unsigned right = wgmma_descriptor(&b);
  UNROLL
  for (int k = 0; k < BANDS; k++) {
    wgmma_from_registers<Element, B == AS_IS>(sums, a.words[k],
                                              right + k * (B == AS_IS ? DOWN : ALONG), add || k);
  }
}

template <Form A, Form B>
void multiply(Sums& sums, Tile& a, Tile& b, bool add = true) {
  const unsigned left = wgmma_descriptor(&a), right = wgmma_descriptor(&b);
  UNROLL
  for (int k = 0; k < BANDS; k++) {
    wgmma<Element, A == TRANSPOSED, B == AS_IS>(sums, left + k * (A == AS_IS ? ALONG : DOWN),
                                                right + k * (B == AS_IS ? DOWN : ALONG), add || k);
  }
}

// The same two with pieces, in which 16 terms span two whole pieces, or 16 rows of one.
template <Form B>
void multiply(Sums& sums, const Operand& a, PiecedTile& b, bool add = true) {
  const unsigned right = wgmma_descriptor(&b);
  UNROLL
  for (int k = 0; k < BANDS; k++) {
    wgmma_by_pieces<Element, B == AS_IS>(sums, a.words[k], right + k * (B == AS_IS ? 16 : 2 * TILE),
                                         add || k);
  }
}

inline void multiply(Sums& sums, Tile& a, PiecedTile& b, bool add) {
  const unsigned left = wgmma_descriptor(&a), right = wgmma_descriptor(&b);
  UNROLL
  for (int k = 0; k < BANDS; k++) {
    wgmma_by_pieces<Element, true>(sums, left + k * ALONG, right + k * 16, add || k);
  }
}

// Part of a matrix in global memory.
template <class T>
struct Rows {
  T* first;
  i64 stride;
  int rows;
  int columns;

  // From this column on.
  Rows from(int column) const { return {first + column, stride, rows, columns - column}; }

  // Calls `move(place in the tile, place here, whether that is inside)` for a thread's pieces.
  template <class Move>
  void for_pieces(Tile& tile, Move move) const {
    const int top = thread_in_warpgroup() / 8, column = thread_in_warpgroup() % 8 * PIECE;
    T* piece = first + top * stride + column;
    UNROLL
    for (int down = 0; down < TILE; down += 16, piece += 16 * stride) {
      move(tile.at(top, 2 * column) + down * 128, piece, top + down < rows && column < columns);
    }
  }

  // A warpgroup starts to copy the first 64 x 64, with zeros past the edges.
  void load(Tile& tile) const {
    for_pieces(tile, [](void* to, T* piece, bool inside) { cp_async<16>(to, piece, inside); });
  }

  void store(Tile& tile) const {
    for_pieces(tile, [](void* from, T* piece, bool inside) {
      const float4 bits = *(const float4*)from;
      if (inside) {
        *(float4*)piece = bits;
      }
    });
  }
};
