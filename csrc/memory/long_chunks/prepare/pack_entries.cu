// Copies the sparse inputs into one dense layout, leaving out padding and bad values, so that no
// later stage meets a stride, a dtype or an index out of range.
// A warp owns one token. Bound by GPU memory.
//
// Macros: those of chunk.cuh; WriteSlot, Key, Beta, Gate, ReadSlot, Query (input types).
#include "memory/long_chunks/chunk.cuh"
#include "memory/long_chunks/scaling.cuh"

// This decays to zero in float32, and keeps sums of g finite.
constexpr float LOWEST_LOG_DECAY = -128.f;

// Lane l holds entries l, l + 32, and so on. An unused one has a slot of -1 and no weight.
constexpr int PER_LANE = ENTRIES / 32;
constexpr int WRITES_PER_LANE = WRITES / 32;

struct LaneEntries {
  i64 given_slots[PER_LANE];
  int slots[PER_LANE];
  EntryWeight weights[PER_LANE] = {};
  bool bad_write = false;
  bool bad_read = false;
  bool write_not_finite = false;
  bool ascending = true;  // whether the write slots are

  void drop(int i) {
    slots[i] = -1;
    weights[i] = {};
  }

  void check(bool is_live, float beta, int W, int R, int S) {
    const int lane = lane_id();
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
      const bool is_write = i < WRITES_PER_LANE;
      const bool outside = !in_range(given_slots[i], S);
      const int n = i * 32 + lane - (is_write ? 0 : WRITES);
      const int for_next_lane = lane == 31 ? given_slots[const_max(i - 1, 0)] : given_slots[i];
      const int previous_slot = is_write ? shfl(for_next_lane, lane - 1) : 0;
      slots[i] = given_slots[i];
      if (!is_live || n >= (is_write ? W : R)) {
        drop(i);
      } else if (is_write) {
        if (weights[i].log_decay < LOWEST_LOG_DECAY) {
          weights[i].log_decay = LOWEST_LOG_DECAY;
        }
        bad_write |= outside;
        write_not_finite |=
            !is_finite(beta * weights[i].weight) || !is_finite(weights[i].log_decay);
        ascending &= n == 0 || previous_slot < slots[i];
      } else {
        bad_read |= outside || !is_finite(weights[i].weight);
      }
    }
  }

  // `slot` is that of the token's write n.
  void check_not_repeated(int slot, int n) {
    UNROLL
    for (int i = 0; i < WRITES_PER_LANE; i++) {
      bad_write |= slots[i] == slot && i * 32 + lane_id() != n;
    }
  }
};

// `bounds[chunk]` gets each sequence's largest |beta * k|, and then its largest sum of a token's
// |q|. Their product bounds its part of the matrix B.
KERNEL(128)
pack_entries(ChunkShape shape, int W, int R, int first_token, Strided<const WriteSlot, 4> k_idx,
             Strided<const Key, 4> k, Strided<const Beta, 3> beta, Strided<const Gate, 4> g,
             Strided<const ReadSlot, 4> q_idx, Strided<const Query, 4> q, const Sequence* sequences,
             int row_length, TokenInfo* tokens, int* slots, EntryWeight* weights, float* bounds) {
  const int lane = lane_id();
  const unsigned index = global_warp_id();
  const unsigned stream = index / (shape.N * shape.C);
  const unsigned in_stream = index % (shape.N * shape.C);
  const int b = stream / shape.H;
  const int h = stream % shape.H;
  const int t = first_token + in_stream;
  const Sequence sequence =
      in_stream < shape.T ? sequences[i64(b) * row_length + t] : Sequence{PADDING, t, t + 1};
  const int chunk_start = t - in_stream % shape.C;
  TokenInfo token = {sequence.bank, sequence.begin - chunk_start, sequence.end - chunk_start, 0.f,
                     output_without_bank(sequence.bank)};

  // Padding is read too, and unused places repeat the last entry, so no load waits for a branch.
  LaneEntries own;
  const int source = min(t, first_token + shape.T - 1);
  const float given_beta = to_float(beta(b, source, h));
  UNROLL
  for (int i = 0; i < PER_LANE; i++) {
    if (i < WRITES_PER_LANE) {
      const int w = min(i * 32 + lane, W - 1);
      own.given_slots[i] = k_idx(b, source, h, w);
      own.weights[i] = {to_float(k(b, source, h, w)), to_float(g(b, source, h, w))};
    } else {
      const int r = min(i * 32 + lane - WRITES, R - 1);
      own.given_slots[i] = q_idx(b, source, h, r);
      own.weights[i].weight = to_float(q(b, source, h, r));
    }
  }
  if (sequence.bank >= 0) {
    token.beta = given_beta;
  }

  own.check(sequence.bank >= 0, token.beta, W, R, shape.S);
  if (ballot(!own.ascending)) {
    for (int n = 0; n < W; n++) {
      own.check_not_repeated(k_idx(b, t, h, n), n);
    }
  }
  // A token that is not finite is skipped, and shows in y. With no reads there is no y, so it keeps
  // its slots, with no weight, and gather.cu has its `fill` spoil them.
  const bool bad_write = ballot(own.bad_write || (READS && own.write_not_finite));
  const bool spoils_bank = !READS && ballot(own.write_not_finite);
  const bool bad_read = ballot(own.bad_read);
  if (bad_write) {
    token.bank = INVALID;
  }
  if (bad_write || spoils_bank) {
    token.beta = 0.f;
  }
  if (bad_write || bad_read || spoils_bank) {
    token.fill = not_a_number();
  }

  float largest_key = 0.f;
  float query_sum = 0.f;
  UNROLL
  for (int i = 0; i < PER_LANE; i++) {
    const bool is_write = i < WRITES_PER_LANE;
    if (bad_write || (bad_read && !is_write)) {
      own.drop(i);
    }
    if (spoils_bank) {
      own.weights[i] = {};
    }
    if (is_write) {
      largest_key = fmaxf(largest_key, fabsf(token.beta * own.weights[i].weight));
    } else {
      query_sum += fabsf(own.weights[i].weight);
    }
    slots[i64(index) * ENTRIES + i * 32 + lane] = own.slots[i];
    weights[i64(index) * ENTRIES + i * 32 + lane] = own.weights[i];
  }
  query_sum = warp_sum(query_sum);
  bounds += i64(index / shape.C) * 2 * shape.C;
  raise_amax(bounds, token.first_in_chunk(), largest_key);
  __syncthreads();
  raise_amax(bounds + shape.C, token.first_in_chunk(), query_sum);
  if (lane == 0) {
    tokens[index] = token;
  }
}
