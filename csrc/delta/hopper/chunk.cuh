// What the kernels of the chunked form pass to each other. docs/delta-kernels.md has the formulas.
// It takes Element and K from the kernel's Config.
#pragma once
#include "delta/hopper/tile.cuh"
#include "delta/span.cuh"

constexpr int CHUNK = TILE;
constexpr int KEY_TILES = ceil_div(Config::K, TILE);

// A chunk's lower triangular matrices. The inverse is the sum of two terms, since one rounding of
// it is too coarse where keys repeat.
enum Triangle { INVERSE_HIGH, INVERSE_LOW, READINGS, TRIANGLES };

// A token's weights. The sweeps need only the first four.
enum Weight {
  READ,        // of its key's reading of the chunk's first state
  QUERY,       // of its query's reading of that state
  WRITE,       // of its miss in the chunk's last state
  CARRY,       // of the first state in the last. It is the same for all the chunk's tokens.
  LOG_DECAY,   // in base 2, from the chunk's start
  BETA,        //
  KEY_NORM,    //
  QUERY_NORM,  // without the scale
  WEIGHTS
};
constexpr int SWEEP_WEIGHTS = CARRY + 1;

// As `Prepared` in delta/inputs.py. The triangles lie in pieces, and only up to the diagonal.
struct Prepared {
  Strided<Element, 4> triangles;  // by batch, value head, Triangle and piece together, and token
  Strided<float, 3> weights;      // by batch, value head and Weight, with tokens last
};

// As `Trail` in delta/planners/stages.py. A state is V rows of K, which lie in pieces.
// `outer` may be absent.
struct Trail {
  Strided<Element, 3> values;
  Strided<Element, 3> between;
  Strided<const Element, 2> outer;
};

// One head of a chunk's first `rows` tokens.
template <class T>
Rows<T> rows_of(const Strided<T, 3>& x, const Chunk& chunk, int head, int rows, int columns) {
  return {x.at(chunk.batch, chunk.begin, head), x.strides[1], rows, columns};
}

// A warpgroup starts to copy queries or keys, from this column on.
template <int COUNT>
void load_keys(Tile (&tiles)[COUNT], const Strided<const Element, 3>& x, const Chunk& chunk,
               int head, int column = 0) {
  UNROLL
  for (int i = 0; i < COUNT; i++) {
    rows_of(x, chunk, head, chunk.live(), Config::K).from(column + i * TILE).load(tiles[i]);
  }
}
