// Where a sweep keeps its slab of the bank. Only its own block touches that slab, so a barrier
// orders all accesses to it.
//
// Both kinds of state have the same methods. A gather reads a slot's `rounded_row` directly. A team
// first has it copied to shared memory by `stage`, and so waits for nothing until it needs the row.
#pragma once
#include "common/ptx_async.cuh"
#include "memory/short_chunks/slab.cuh"

// Read in place of an absent row, which takes fewer instructions than leaving its loads out.
alignas(16) __device__ const float ZERO_ROW[Slab::COLUMNS] = {};

// Room in shared memory for every team's next row, in T. Each thread reads only what it has staged.
template <class T>
struct StagedRows {
  static constexpr int BYTES = VEC * sizeof(T);
  struct alignas(BYTES) Bits {
    unsigned words[BYTES / 4];
  };
  Bits pieces[LANE_PIECES][THREADS];

  // Pieces from number `count` on become zeros, and are not read.
  void stage(const T* row, int count) {
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      const int piece = i * TEAM_LANES + lane_in_team();
      Bits* to = &pieces[i ^ own_piece() / TEAM_LANES][threadIdx.x];
      cp_async<BYTES>(to, row + piece * VEC, piece < count);
    }
  }

  // Gives the words of piece_of_lane(i).
  void read(unsigned* words, int i) const {
    const Bits bits = pieces[i][threadIdx.x];
    memcpy(words, bits.words, BYTES);
  }
};

template <class T>
void store_row(T* to, const TeamRow& row, const Columns& columns) {
  UNROLL
  for (int i = 0; i < LANE_PIECES; i++) {
    if (columns.has(piece_of_lane(i))) {
      row.pieces[i].store(to + piece_of_lane(i) * VEC);
    }
  }
}

// For serving: a request's bank in the pool, which is rounded once in each chunk that writes a row.
template <class T>
struct PoolState {
  using Rounded = T;
  using Staged = StagedRows<T>;

  T* first_row;  // from the slab's first column on
  i64 row_stride;
  Columns columns;

  const T* rounded_row(int slot) const {
    return slot == NO_SLOT ? (const T*)ZERO_ROW : first_row + slot * row_stride;
  }

  void stage(Staged& staged, int slot) const {
    staged.stage(first_row + slot * row_stride, columns.pieces);
  }

  static TeamRow staged_row(const Staged& staged) {
    TeamRow row;
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      Vec<T, VEC> piece;
      staged.read(piece.words, i);
      row.pieces[i] = Piece::of(piece);
    }
    return row;
  }

  void store(int slot, const TeamRow& row, CachePolicy policy) {
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      Vec<T, VEC> rounded;
      rounded.set(row.pieces[i].x);
      if (columns.has(piece_of_lane(i))) {
        store_with_policy<VEC * sizeof(T)>(first_row + slot * row_stride + piece_of_lane(i) * VEC,
                                           rounded.words, policy);
      }
    }
  }
};
