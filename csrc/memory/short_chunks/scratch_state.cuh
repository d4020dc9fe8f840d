// The state of a sweep in training: a bank that must not change, and copies of the rows that the
// sweep has stored. A bit in shared memory tells which slots have a copy, so a new sequence only
// clears the bits. state.cuh describes the methods.
//
// A hot row is stored once for every chunk, which is too often to round it to 16 bits. So a copy
// has 24: each value rounded to a T, which is all that a gather reads, and a byte for the rest.
#pragma once
#include "memory/short_chunks/state.cuh"

// A piece in 24 bits for each value. Counted in the bits of a float, the value is the rounded one
// plus its signed byte << SHIFT.
template <class T>
struct SplitPiece {
  static constexpr int SHIFT = is_same<T, bf16> ? 8 : 5;
  static constexpr unsigned BIAS = 0x80808080u;  // flipping these bits adds 128 to each byte

  Vec<T, VEC> rounded;
  unsigned rest[VEC / 4];

  static SplitPiece of(const Piece& piece) {
    SplitPiece split;
    unsigned low[VEC];  // byte 1 of each is the rest, plus 128
    if constexpr (is_same<T, bf16>) {
      constexpr int QUIET_NAN = 0x7fc00000;  // which, unlike larger ones, survives the carry
      UNROLL
      for (int i = 0; i < VEC; i++) {
        low[i] = min(int(__float_as_uint(piece.x[i])), QUIET_NAN) + 0x8080u;
      }
      UNROLL
      for (int i = 0; i < VEC / 2; i++) {
        split.rounded.words[i] = __byte_perm(low[2 * i], low[2 * i + 1], 0x7632);
      }
    } else {
      split.rounded.set(piece.x);
      UNROLL
      for (int i = 0; i < VEC; i++) {
        const int error = __float_as_uint(piece.x[i]) - __float_as_uint(split.rounded[i]);
        const int units = ((error >> (SHIFT - 1)) + 1) >> 1;
        const bool is_normal = fabsf(split.rounded[i]) >= 0x1p-14f && is_finite(split.rounded[i]);
        low[i] = (128 + (is_normal ? min(units, 127) : 0)) << 8;
      }
    }
    UNROLL
    for (int i = 0; i < VEC / 4; i++) {
      split.rest[i] = __byte_perm(__byte_perm(low[4 * i], low[4 * i + 1], 0x51),
                                  __byte_perm(low[4 * i + 2], low[4 * i + 3], 0x51), 0x5410) ^
                      BIAS;
    }
    return split;
  }

  Piece value() const {
    Piece piece;
    UNROLL
    for (int i = 0; i < VEC; i++) {
      unsigned bits;
      if constexpr (is_same<T, bf16>) {
        // The lowest byte repeats the rest, which moves the value by less than its rounding did.
        bits = __byte_perm(rounded.words[i / 2], rest[i / 4] ^ BIAS,
                           (i % 2 ? 0x3200 : 0x1000) + 0x11 * (4 + i % 4)) -
               0x8080u;
      } else {
        const int units = (signed char)(rest[i / 4] >> i % 4 * 8);
        bits = __float_as_uint(rounded[i]) + units * (1 << SHIFT);
      }
      piece.x[i] = __uint_as_float(bits);
    }
    return piece;
  }
};

// The copies of two neighbouring slots, in an order that keeps each in one piece and aligned.
template <class T>
struct CopyPair {
  T even[Slab::COLUMNS];
  unsigned char rests[2][Slab::COLUMNS];
  T odd[Slab::COLUMNS];
};

template <class T>
struct ScratchState {
  using Rounded = T;

  struct Staged {
    StagedRows<T> rounded;
    StagedRows<unsigned char> rest;
  };

  CopyPair<T>* copies;  // [S / 2]
  unsigned* has_copy;   // [words]
  int words;
  Columns columns;
  const T* first_row;  // of the bank, from the slab's first column on
  unsigned row_bytes;

  ScratchState(CopyPair<T>* scratch, void* shared_bits, int S, const Columns& columns)
      : copies(in_register(scratch + i64(blockIdx.x) * ceil_div(S, 2))),
        has_copy((unsigned*)shared_bits),
        words(ceil_div(S, 32)),
        columns(columns) {}

  // Starts again from banks[bank, h], or from zeros if `banks` is absent. The whole block calls it.
  void reset(const Strided<const T, 3>& banks, int bank, int h) {
    first_row = banks.data ? banks.at(bank, h) + columns.first : (const T*)ZERO_ROW;
    row_bytes = banks.data ? banks.strides[2] * sizeof(T) : 0;
    __syncthreads();
    NO_UNROLL
    for (int i = threadIdx.x; i < words; i += THREADS) {
      has_copy[i] = 0;
    }
    __syncthreads();
  }

  const T* rounded_row(int slot) const {
    if (slot == NO_SLOT) {
      return (const T*)ZERO_ROW;
    }
    return is_copied(slot) ? rounded_copy(slot) : in_bank(slot);
  }

  void stage(Staged& staged, int slot) const {
    const bool copied = is_copied(slot);
    staged.rounded.stage(copied ? rounded_copy(slot) : in_bank(slot), columns.pieces);
    staged.rest.stage(rest_of_copy(slot), copied ? PIECES : 0);
  }

  static TeamRow staged_row(const Staged& staged) {
    TeamRow row;
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      SplitPiece<T> split;
      staged.rounded.read(split.rounded.words, i);
      staged.rest.read(split.rest, i);
      row.pieces[i] = split.value();
    }
    return row;
  }

  // Pieces that do not exist are zeros. They are stored too, so that no sector is written in part.
  void store(int slot, const TeamRow& row, CachePolicy policy) {
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      const SplitPiece<T> split = SplitPiece<T>::of(row.pieces[i]);
      store_with_policy<2 * VEC>(rounded_copy(slot) + piece_of_lane(i) * VEC, split.rounded.words,
                                 policy);
      store_with_policy<VEC>(rest_of_copy(slot) + piece_of_lane(i) * VEC, split.rest, policy);
    }
    if (lane_in_team() == 0) {
      atomicOr(&has_copy[unsigned(slot) / 32], 1u << slot % 32u);
    }
  }

  // Shares the copied rows among the teams. Each calls start(slot) for a few rows, and then
  // finish(slot, row, what start returned) for each. A team with none left is given NO_SLOT.
  template <class Start, class Finish>
  void for_each_copy(Start start, Finish finish) const {
    constexpr int BATCH = 2;
    int word = team_id() - TEAMS;
    unsigned bits = 0;
    const auto next_slot = [&] {
      while (!bits && word + TEAMS < words) {
        bits = has_copy[word += TEAMS];
      }
      const int slot = bits ? word * 32 + __ffs(bits) - 1 : NO_SLOT;
      bits &= bits - 1;
      return slot;
    };
    for (bool more = true; more;) {
      int slots[BATCH];
      SplitPiece<T> rows[BATCH][LANE_PIECES] = {};
      decltype(start(0)) started[BATCH];
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        slots[i] = next_slot();
        load_copy(rows[i], slots[i]);
        started[i] = start(slots[i]);
      }
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        TeamRow row;
        UNROLL
        for (int j = 0; j < LANE_PIECES; j++) {
          row.pieces[j] = rows[i][j].value();
        }
        finish(slots[i], row, started[i]);
      }
      more = ballot(slots[BATCH - 1] != NO_SLOT);
    }
  }

 private:
  bool is_copied(unsigned slot) const { return has_copy[slot / 32] >> slot % 32 & 1; }

  const T* in_bank(unsigned slot) const {
    return (const T*)((const char*)first_row + u64(slot) * row_bytes);
  }

  void load_copy(SplitPiece<T> (&row)[LANE_PIECES], int slot) const {
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      const int column = piece_of_lane(i) * VEC;
      row[i].rounded.load_streaming(rounded_copy(slot) + column, slot != NO_SLOT);
      load_past_l1<VEC>(row[i].rest, rest_of_copy(slot) + column, slot != NO_SLOT);
    }
  }

  T* rounded_copy(unsigned slot) const {
    return (T*)((char*)copies + (slot * 3 + slot % 2) * Slab::COLUMNS);
  }

  unsigned char* rest_of_copy(unsigned slot) const {
    return (unsigned char*)copies + (slot * 3 + 2 - slot % 2 * 2) * Slab::COLUMNS;
  }
};
