// How a block of the sweeps holds its slab: the columns that it owns, of every row of one head.
//
// A row of the slab is eight pieces of neighbouring columns. The threads share rows in two ways:
//  - By token. Eight neighbouring threads hold a piece each, of the row of one of the chunk's
//  tokens.
//  - By run. A team of four threads holds the row of one slot, with two pieces each. That takes
//    fewer instructions for each step of a run.
#pragma once
#include "memory/short_chunks/chunk.cuh"

struct Slab {
  static constexpr int VEC = PIECE_COLUMNS;  // of a piece: 4 or 8
  static constexpr int PIECES = 8;
  static constexpr int COLUMNS = PIECES * VEC;
  static constexpr int STAGES = WALK_STAGES;  // how many runs ahead a team loads: 1 or 2
  // Whether the blocks of two neighbouring slabs form a cluster, and keep in step. Each then finds
  // in L2 the tables that the other has just read, and the sectors in which their columns meet.
  static constexpr bool PAIRED = PAIRED_SLABS;
};

constexpr int THREADS = 512;
constexpr int VEC = Slab::VEC;
constexpr int PIECES = Slab::PIECES;
constexpr int TOKENS_PER_WARP = 32 / PIECES;
constexpr int TEAM_LANES = 4;
constexpr int TEAMS = THREADS / TEAM_LANES;
constexpr int LANE_PIECES = PIECES / TEAM_LANES;

// With chunks shorter than 64, the last warps work only by run.
inline bool works_by_token() { return C * PIECES == THREADS || threadIdx.x < C * PIECES; }
inline int own_token() { return threadIdx.x / PIECES; }
inline int own_piece() { return threadIdx.x % PIECES; }
inline int team_id() { return threadIdx.x / TEAM_LANES; }
inline int lane_in_team() { return threadIdx.x % TEAM_LANES; }

// The pieces that a team's lane holds. Neighbouring teams take theirs in different orders, so that
// eight neighbouring threads always read different banks of shared memory.
inline int piece_of_lane(int i) { return own_piece() ^ i * TEAM_LANES; }

// These work within each group of LANES neighbouring lanes. The whole warp calls them.
template <int LANES, class T>
T from_lane(T x, int lane) {
  if constexpr (sizeof(T) == 8) {
    return (T)__shfl_sync(ALL_LANES, (u64)x, lane, LANES);
  } else {
    return __shfl_sync(ALL_LANES, x, lane, LANES);
  }
}

template <int LANES>
float sum_of_lanes(float x) {
  UNROLL
  for (int step = 1; step < LANES; step *= 2) {
    x += shfl_xor(x, step);
  }
  return x;
}

struct Piece {
  float x[VEC] = {};

  template <class T>
  static Piece of(const Vec<T, VEC>& stored) {
    Piece piece;
    UNROLL
    for (int i = 0; i < VEC; i++) {
      piece.x[i] = stored[i];
    }
    return piece;
  }

  template <class T>
  void store(T* to) const {
    constexpr int COUNT = const_min(VEC, 16 / sizeof(T));
    UNROLL
    for (int i = 0; i < VEC; i += COUNT) {
      Vec<T, COUNT>::store(to + i, x + i);
    }
  }

  // this += weight * other
  void add(float weight, const Piece& other) {
    UNROLL
    for (int i = 0; i < VEC; i++) {
      x[i] = fmaf(weight, other.x[i], x[i]);
    }
  }

  Piece times(float factor) const {
    Piece result;
    UNROLL
    for (int i = 0; i < VEC; i++) {
      result.x[i] = factor * x[i];
    }
    return result;
  }

  float dot(const Piece& other) const {
    float sum = x[0] * other.x[0];
    UNROLL
    for (int i = 1; i < VEC; i++) {
      sum = fmaf(x[i], other.x[i], sum);
    }
    return sum;
  }
};

// A row of the slab in float32. Each piece is stored four columns at a time, so that an access to
// all eight covers 128 bytes without a gap.
struct alignas(16) FloatRow {
  float4 quads[VEC / 4][PIECES];

  Piece get(int index) const {
    Piece piece;
    UNROLL
    for (int i = 0; i < VEC / 4; i++) {
      const float4 quad = quads[i][index];
      piece.x[4 * i] = quad.x, piece.x[4 * i + 1] = quad.y;
      piece.x[4 * i + 2] = quad.z, piece.x[4 * i + 3] = quad.w;
    }
    return piece;
  }

  void set(int index, const Piece& piece) {
    UNROLL
    for (int i = 0; i < VEC / 4; i++) {
      const float* x = piece.x + 4 * i;
      quads[i][index] = {x[0], x[1], x[2], x[3]};
    }
  }
};

// A row for each token of a chunk, in shared memory. Rows past its last token are zeros.
struct Tile {
  FloatRow rows[C];

  const FloatRow& operator[](int token) const { return rows[token]; }

  void set_own(const Piece& piece) {
    if (works_by_token()) {
      rows[own_token()].set(own_piece(), piece);
    }
  }
};

// A lane's share of its team's row.
struct TeamRow {
  Piece pieces[LANE_PIECES];

  void scale(float factor) {
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      pieces[i] = pieces[i].times(factor);
    }
  }

  // this += weight * other
  void add(float weight, const FloatRow& other) {
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      pieces[i].add(weight, other.get(piece_of_lane(i)));
    }
  }

  // The whole warp calls this, and every lane of a team gets the result.
  float dot(const FloatRow& other) const {
    float sum = pieces[0].dot(other.get(piece_of_lane(0)));
    UNROLL
    for (int i = 1; i < LANE_PIECES; i++) {
      sum += pieces[i].dot(other.get(piece_of_lane(i)));
    }
    return sum_of_lanes<TEAM_LANES>(sum);
  }
};

// The columns of a block's slab. The last slab may reach past the end of the rows.
struct Columns {
  int first;
  int pieces;  // that exist

  Columns(int slab, int D) : first(slab * Slab::COLUMNS), pieces((D - first) / VEC) {}

  bool has(int piece) const { return piece < pieces; }
};
