// Builds a chunk's two matrices from the pairs of entries that share a slot:
//   A[t, j] = sum over slots of k[t] * decay(j -> t) * beta[j] k[j], for j < t
//   B[t, j] = the same with q[t], for j <= t
// It also lists the terms with which each token gathers from the chunk's starting bank. For the
// backward, the terms are of its writes alone, and gather from the final bank's gradient.
//
// A warp sums one row of A or B in shared memory, in a fixed order. Bound by the latency of the
// lists of writes; the work grows with the square of a slot's entries, until they have decayed.
//
// Macros: those of chunk.cuh; Operand (the matrices' type); LONG_CHUNKS (their rows fill shared
// memory, so that a warp may have more registers).
#include "memory/long_chunks/chunk.cuh"
#include "memory/long_chunks/scaling.cuh"
#include "memory/long_chunks/shared_row.cuh"

// A lane follows up to this many earlier writes by itself. The whole warp follows a longer run.
constexpr int SHORT_RUN = 6;

// Each lane adds its entry's pairs with `count` writes.
inline void add_short_runs(float* row, const Write (&writes)[SHORT_RUN], int count, float weight,
                           LogDecay log_decay) {
  UNROLL
  for (int m = 0; m < SHORT_RUN; m++) {
    if (!ballot(m < count)) {
      break;
    }
    // Lanes that meet at one token add in lane order.
    const int token = m < count ? writes[m].token() : -1;
    const int lanes_before = __popc(__match_any_sync(ALL_LANES, token) & lanes_below());
    const int own_turn = m < count ? lanes_before : -1;
    const float term = weight * writes[m].weight * writes[m].decay_until(log_decay);
    for (int turn = 0; ballot(own_turn >= turn); turn++) {
      if (own_turn == turn) {
        row[token] += term;
      }
      __syncwarp();
    }
  }
}

// The whole warp adds one entry's pairs with the `count` writes that end at `last`, or with the
// latest 32 * BATCH of them. Returns the decay of the earliest that it had room for.
template <int BATCH>
float add_latest_writes(float* row, const Write* last, int count, float weight,
                        LogDecay log_decay) {
  const int lane = lane_id();
  Write writes[BATCH];
  UNROLL
  for (int j = 0; j < BATCH; j++) {
    writes[j] = lane + j * 32 < count ? (last - lane)[-j * 32] : Write{};
  }
  // Their tokens are distinct, so all the sums can be read before any is stored.
  float sums[BATCH];
  UNROLL
  for (int j = 0; j < BATCH; j++) {
    const Write& write = writes[j];
    sums[j] = row[write.token()] + weight * write.weight * write.decay_until(log_decay);
  }
  UNROLL
  for (int j = 0; j < BATCH; j++) {
    if (lane + j * 32 < count) {
      row[writes[j].token()] = sums[j];
    }
  }
  return shfl(writes[BATCH - 1].decay_until(log_decay), 31);
}

// The same for all the writes, back to where they have decayed to nothing.
inline void add_long_run(float* row, const Write* last, int count, float weight,
                         LogDecay log_decay) {
  constexpr int BATCH = LONG_CHUNKS ? 8 : 4;
  constexpr int LAST_BATCH = 2;
  for (; count > 32 * LAST_BATCH; count -= 32 * BATCH, last -= 32 * BATCH) {
    if (add_latest_writes<BATCH>(row, last, count, weight, log_decay) < NEGLIGIBLE_DECAY<Operand>) {
      count = 0;
    }
  }
  if (count > 0) {
    add_latest_writes<LAST_BATCH>(row, last, count, weight, log_decay);
  }
  __syncwarp();
}

// Sums the pairs of a token's writes or reads. visit(n, slot, position, weight, log_decay) sees
// each.
template <class Visit>
void sum_pairs(float* row, int entries, const int* slots, const EntryWeight* weights,
               const int* positions, const EarlierWrites* earlier_writes, const Write* writes,
               Visit visit) {
  for (int n = lane_id(); n < entries; n += 32) {
    const int slot = slots[n];
    const int position = positions[n];
    const float weight = weights[n].weight;
    const EarlierWrites earlier = slot < 0 ? EarlierWrites{} : earlier_writes[position];
    const int count = earlier.end - earlier.begin;
    const int short_count = count <= SHORT_RUN ? count : 0;
    Write own[SHORT_RUN];
    UNROLL
    for (int m = 0; m < SHORT_RUN; m++) {
      own[m] = m < short_count ? writes[earlier.begin + m] : Write{};
    }
    visit(n, slot, position, weight, earlier.log_decay);

    add_short_runs(row, own, short_count, weight, earlier.log_decay);
    for (unsigned left = ballot(count > SHORT_RUN); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const Write* last = writes + shfl(earlier.end - 1, owner);
      const LogDecay log_decay = shfl(earlier.log_decay, owner);
      add_long_run(row, last, shfl(count, owner), shfl(weight, owner), log_decay);
    }
  }
}

// Where tokens repeat with long keys and slow decay, a row of A has many large elements. Rounding
// to float16 then leaves an error in the bank's gradient that grows as the length of that row. A
// write keeps only 1 - beta k . k of that gradient along k, but all of the error. This says whether
// the gradient of g may so be 1% off.
inline bool cancels(const SharedRow& row, float beta_k_dot_k) {
  constexpr float MAX_GROWTH = 40.f;
  constexpr float LEAST_KEPT = 0.1f;  // below this, it is the absolute error that matters
  const float allowed = MAX_GROWTH * fmaxf(fabsf(1.f - beta_k_dot_k), LEAST_KEPT);
  return row.sum_of_squares() > allowed * allowed;
}

// Rows are written up to the end of their diagonal block of 128. Blocks take A and B in turn, and
// the longest rows first. `run_extents` and `terms_cancel` are null without a backward. The latter
// starts as 0, and becomes 1 if any row cancels.
KERNEL(128, LONG_CHUNKS ? 7 : 10)
pair_matrices(ChunkShape shape, const TokenInfo* __restrict__ tokens, const int* __restrict__ slots,
              const EntryWeight* __restrict__ weights, const int* __restrict__ positions,
              const EarlierWrites* __restrict__ earlier_writes, const Write* __restrict__ writes,
              const int* __restrict__ latest_versions, const RunExtent* __restrict__ run_extents,
              const float* bounds, GatherTerm* __restrict__ terms, Operand* A, Operand* B,
              float* b_scales, int* terms_cancel) {
  const int lane = lane_id();
  constexpr int MATRICES = READS ? 2 : 1;
  const int blocks_per_chunk = shape.C * MATRICES / WARPS_PER_BLOCK;
  const unsigned block = blockIdx.x % blocks_per_chunk;
  const i64 chunk = blockIdx.x / blocks_per_chunk;
  const bool is_b = block % MATRICES;
  const int t = shape.C - 1 - (block / MATRICES * WARPS_PER_BLOCK + threadIdx.x / 32);
  const int width = (t / 128 + 1) * 128;
  const i64 index = chunk * shape.C + t;
  const i64 first = index * ENTRIES + is_b * WRITES;

  const SharedRow row(shape.C, width);
  const TokenInfo token = tokens[index];
  bounds += chunk * 2 * shape.C + token.first_in_chunk();
  const float scale = is_b ? scale_for<15>(bounds[0] * bounds[shape.C]) : 1.f;
  earlier_writes += chunk * shape.entries();
  writes += chunk * shape.entries();
  float k_dot_k = 0.f;  // this lane's part
  const auto list_term = [&](int n, int slot, int position, float weight, LogDecay log_decay) {
    if (!run_extents) {
      const int version =
          slot < 0 ? -1 : version_before(latest_versions, shape, chunk, token, slot);
      terms[first + n] = {slot < 0      ? NO_ROW
                          : version < 0 ? slot
                                        : ~version,
                          weight * log_decay.decay()};
    } else if (!is_b) {
      k_dot_k += weight * weight;
      const bool reaches_final_bank = slot >= 0 && token.end > shape.C;
      const float decay =
          reaches_final_bank ? run_extents[chunk * shape.entries() + position].decay_to_end : 0.f;
      terms[index * WRITES + n] = {reaches_final_bank ? slot : NO_ROW, token.beta * weight * decay};
    }
  };
  sum_pairs(row.values, is_b ? READS : WRITES, slots + first, weights + first, positions + first,
            earlier_writes, writes, list_term);

  if (is_b && lane == 0) {
    b_scales[index] = scale;
  }
  if (!is_b && terms_cancel && cancels(row, token.beta * warp_sum(k_dot_k))) {
    *terms_cancel = 1;
  }
  row.store((is_b ? B : A) + index * shape.C, reciprocal_of_scale(scale));
}
