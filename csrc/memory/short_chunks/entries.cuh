// Reads a chunk's entries into the registers of a block, and drops padding and bad slots.
#pragma once
#include "memory/short_chunks/chunk.cuh"

// A warp holds TOKENS_PER_WARP tokens. Of each, lane l holds entries l, l + 32, and so on.
constexpr int THREADS = PREPARE_THREADS;
constexpr int TOKENS_PER_WARP = C / (THREADS / 32);
constexpr int ENTRIES_PER_LANE = ENTRIES / 32;
constexpr int WRITES_PER_LANE = WRITES / 32;

struct Inputs {
  Strided<const WriteSlot, 4> k_idx;
  Strided<const Key, 4> k;
  Strided<const Beta, 3> beta;
  Strided<const Gate, 4> g;
  Strided<const ReadSlot, 4> q_idx;
  Strided<const Query, 4> q;
  int W, R;
};

// What is the same for all of a token's entries. Its weights are divided by their scale, a power of
// two that brings them below 1.
struct alignas(16) TokenScalars {
  float beta, fill, write_scale, read_scale;

  float scale(bool is_write) const { return is_write ? write_scale : read_scale; }
};

struct Entry {
  int slot = NO_SLOT;
  float weight = 0.f;
  float decay = 1.f;
};

inline float round_to_step_weight(float x) {
  return __uint_as_float((__float_as_uint(x) + (ENTRY_MASK + 1) / 2) & ~ENTRY_MASK);
}

// Divides COUNT entries of every lane by their common scale, which is NaN if any is not finite.
template <int COUNT>
float normalize(Entry* entries) {
  constexpr unsigned LARGEST_EXPONENT = 253;  // biased: its reciprocal is still a normal float
  unsigned largest = 0;
  UNROLL
  for (int i = 0; i < COUNT; i++) {
    largest = max(largest, __float_as_uint(fabsf(entries[i].weight)));
  }
  largest = __reduce_max_sync(ALL_LANES, largest);
  const bool all_finite = largest < FLOAT_EXPONENT_BITS;
  const unsigned exponent = min((largest >> 23) + 1, LARGEST_EXPONENT);
  const float reciprocal = __uint_as_float((254 - exponent) << 23);
  UNROLL
  for (int i = 0; i < COUNT; i++) {
    entries[i].weight = all_finite ? round_to_step_weight(entries[i].weight * reciprocal) : 0.f;
  }
  return all_finite ? __uint_as_float(exponent << 23) : not_a_number();
}

// One token's entries, as a lane holds them.
struct TokenEntries {
  Entry entries[ENTRIES_PER_LANE];

  static constexpr bool is_write(int i) { return i < WRITES_PER_LANE; }

  // Unused places repeat the last entry, so that no load waits for a branch.
  void load(const Inputs& x, int b, int t, int h, int S) {
    UNROLL
    for (int i = 0; i < ENTRIES_PER_LANE; i++) {
      i64 slot;
      if (is_write(i)) {
        const int n = min(i * 32 + lane_id(), x.W - 1);
        slot = x.k_idx(b, t, h, n);
        entries[i].weight = to_float(x.k(b, t, h, n));
        entries[i].decay = to_float(x.g(b, t, h, n));
      } else {
        const int n = min(i * 32 + lane_id() - WRITES, x.R - 1);
        slot = x.q_idx(b, t, h, n);
        entries[i].weight = to_float(x.q(b, t, h, n));
      }
      entries[i].slot = in_range(slot, S) ? int(slot) : NO_SLOT;
    }
  }

  // A token with a bad write slot is skipped, and one with a bad read slot reads nothing.
  TokenScalars check(bool is_live, float beta, int W, int R) {
    bool bad_write = false;
    bool bad_read = false;
    UNROLL
    for (int i = 0; i < ENTRIES_PER_LANE; i++) {
      (is_write(i) ? bad_write : bad_read) |= entries[i].slot == NO_SLOT;
      if (i * 32 + lane_id() >= (is_write(i) ? W : WRITES + R)) {
        entries[i] = {};
      } else if (is_write(i)) {
        entries[i].decay = expf(entries[i].decay);
      }
    }
    bad_write = ballot(bad_write || !is_live) || repeats_a_write_slot(W);
    bad_read = ballot(bad_read);
    UNROLL
    for (int i = 0; i < ENTRIES_PER_LANE; i++) {
      if (bad_write || (bad_read && !is_write(i))) {
        entries[i] = {};
      }
    }
    return {bad_write ? 0.f : beta, bad_write || bad_read ? not_a_number() : 0.f,
            normalize<WRITES_PER_LANE>(entries), normalize<READS / 32>(entries + WRITES_PER_LANE)};
  }

  // Slots in ascending order, as top-k gives them, need no comparison of every pair.
  bool repeats_a_write_slot(int W) const {
    const int lane = lane_id();
    bool out_of_order = false;
    UNROLL
    for (int i = 0; i < WRITES_PER_LANE; i++) {
      const int for_next_lane = lane == 31 ? entries[const_max(i - 1, 0)].slot : entries[i].slot;
      const int previous = shfl(for_next_lane, lane - 1);
      const int n = i * 32 + lane;
      out_of_order |= n > 0 && n < W && previous >= entries[i].slot;
    }
    if (!ballot(out_of_order)) {
      return false;
    }
    bool repeats = false;
    UNROLL
    for (int i = 0; i < WRITES_PER_LANE; i++) {
      for (int owner = 0; owner < min(32, W - i * 32); owner++) {
        const int slot = shfl(entries[i].slot, owner);
        UNROLL
        for (int j = 0; j < WRITES_PER_LANE; j++) {
          repeats |= entries[j].slot == slot && (i != j || owner != lane);
        }
      }
    }
    return ballot(repeats);
  }
};

// All the entries that a thread holds.
struct OwnEntries {
  static constexpr int COUNT = TOKENS_PER_WARP * ENTRIES_PER_LANE;
  TokenEntries tokens[TOKENS_PER_WARP];

  Entry& operator[](int i) { return tokens[i / ENTRIES_PER_LANE].entries[i % ENTRIES_PER_LANE]; }

  static int token(int i) { return threadIdx.x / 32 * TOKENS_PER_WARP + i / ENTRIES_PER_LANE; }
  static int place(int i) { return i % ENTRIES_PER_LANE * 32 + lane_id(); }
  static int number(int i) { return token(i) * ENTRIES + place(i); }
  static constexpr bool is_write(int i) { return TokenEntries::is_write(i % ENTRIES_PER_LANE); }

  // Whether it becomes a step of a run.
  bool is_step(int i) { return (Chunking::BACKWARD || is_write(i)) && (*this)[i].slot != NO_SLOT; }

  void load(TokenScalars* scalars, const Inputs& x, const Span& chunk, int S) {
    const int first = token(0);
    float betas[TOKENS_PER_WARP];
    UNROLL
    for (int i = 0; i < TOKENS_PER_WARP; i++) {
      const int t = min(chunk.begin + first + i, chunk.end - 1);
      tokens[i].load(x, chunk.b, t, chunk.h, S);
      betas[i] = to_float(x.beta(chunk.b, t, chunk.h));
    }
    UNROLL
    for (int i = 0; i < TOKENS_PER_WARP; i++) {
      const TokenScalars found = tokens[i].check(first + i < chunk.length(), betas[i], x.W, x.R);
      if (lane_id() == 0) {
        scalars[first + i] = found;
      }
    }
  }
};
