// Exact product-key top-k. Each factor's best K columns are ranked, and the factors are folded in
// from the left, keeping the best K sums.
// A warp owns one row, and sorts in registers. Bound by instruction issue.
//
// Macros: Score (the type); K; FACTORS (a list of sizes); SortKey (unsigned if a score and a slot
// fit in 32 bits, else u64); PADDED_K (a power of two, at least K and 32); TILE (the columns sorted
// at once, a power of two from PADDED_K); RANK_PAIRS (each i * 256 + j that can win, those that win
// ties first).
#include "memory/bitonic.cuh"
#include "memory/sequence.cuh"

__device__ const int factors[] = {FACTORS};
__device__ const unsigned short rank_pairs[] = {RANK_PAIRS};
constexpr int FACTOR_COUNT = sizeof(factors) / sizeof(factors[0]);
constexpr int PAIR_COUNT = sizeof(rank_pairs) / sizeof(rank_pairs[0]);
constexpr int PER_LANE = PADDED_K / 32;

// A sort key is an ordered score above an index, or the reverse.
constexpr int HALF_BITS = sizeof(SortKey) * 4;
constexpr SortKey LOW_HALF = (SortKey(1) << HALF_BITS) - 1;
constexpr unsigned SCORE_SIGN = 1u << (sizeof(Score) * 8 - 1);

struct alignas(8) Ranked {
  float value;
  int index;
};

// Unsigned integers in the order of the floats, with NaN as -inf. Zero is below them all.
inline unsigned to_ordered(float x) {
  const unsigned bits = x == x ? __float_as_uint(x) : MINUS_INFINITY_BITS;
  return bits ^ (int(bits) >> 31 | 0x80000000u);
}

inline float from_ordered(unsigned x) { return __uint_as_float(x ^ (int(~x) >> 31 | 0x80000000u)); }

// The same in a Score's own width.
inline unsigned score_to_ordered(Score x) {
  unsigned bits = 0;
  memcpy(&bits, &x, sizeof x);
  if (to_float(x) != to_float(x)) {
    bits = pack<Score>(minus_infinity(), 0.f);
  }
  return bits ^ (bits & SCORE_SIGN ? SCORE_SIGN * 2 - 1 : SCORE_SIGN);
}

inline Score score_from_ordered(unsigned bits) {
  bits ^= bits & SCORE_SIGN ? SCORE_SIGN : SCORE_SIGN * 2 - 1;
  Score x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// Ranks a factor's best K columns.
void rank_factor(Ranked* ranked, const Score* scores, i64 stride, int columns) {
  const int lane = lane_id();
  SortKey best[PER_LANE];
  for (int first = 0; first < columns; first += TILE) {
    Score given[TILE / 32];
    SortKey keys[TILE / 32];
    UNROLL
    for (int r = 0; r < TILE / 32; r++) {
      given[r] = scores[min(first + r * 32 + lane, columns - 1) * stride];
    }
    UNROLL
    for (int r = 0; r < TILE / 32; r++) {
      const int column = first + r * 32 + lane;
      keys[r] = column < columns ? SortKey(score_to_ordered(given[r])) << HALF_BITS | column : 0;
    }
    SortKey tile_best[PER_LANE];
    bitonic_sort<PADDED_K>(keys);
    keep_largest(tile_best, keys);
    if (first == 0) {
      UNROLL
      for (int r = 0; r < PER_LANE; r++) {
        best[r] = tile_best[r];
      }
    } else {
      UNROLL
      for (int r = 0; r < PER_LANE; r++) {
        best[r] = max(best[r], shfl_xor(tile_best[PER_LANE - 1 - r], 31));
      }
      bitonic_merge<PADDED_K / 2>(best);
    }
  }
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    if (lane * PER_LANE + r < K) {
      ranked[lane * PER_LANE + r] = {to_float(score_from_ordered(best[r] >> HALF_BITS)),
                                     int(best[r] & LOW_HALF)};
    }
  }
  __syncwarp();
}

// `above` of the sums exceed `threshold`, and ties with it make up the rest of those to keep.
struct Cut {
  unsigned threshold;
  int above;
};

// A radix select, one bit at a time. Bits in which all the sums agree, which are most for 16-bit
// scores, need no trial. A sum of 0 is absent.
template <int N>
Cut radix_select(const unsigned (&sums)[N], int keep) {
  unsigned in_all = ~0u;
  unsigned in_any = 0;
  UNROLL
  for (int r = 0; r < N; r++) {
    in_all &= sums[r] ? sums[r] : ~0u;
    in_any |= sums[r];
  }
  Cut cut = {__reduce_and_sync(ALL_LANES, in_all), 0};
  unsigned undecided = __reduce_or_sync(ALL_LANES, in_any) ^ cut.threshold;
  while (undecided && cut.above < keep) {
    const unsigned bit = 1u << (31 - __clz(undecided));
    int count = 0;
    UNROLL
    for (int r = 0; r < N; r++) {
      count += sums[r] >= (cut.threshold | bit);
    }
    count = __reduce_add_sync(ALL_LANES, count);
    if (count > keep) {
      cut.threshold |= bit;
    } else {
      cut.above = count;
    }
    if (count == keep) {
      cut.threshold = (cut.threshold | bit) - 1;
    }
    undecided ^= bit;
  }
  return cut;
}

// Lists the `keep` rank pairs with the best sums, in their order in rank_pairs.
void choose_pairs(unsigned short* chosen, const Ranked* left, int left_count, const Ranked* right,
                  int right_count, int keep) {
  constexpr int N = ceil_div(PAIR_COUNT, 32);
  const int lane = lane_id();
  unsigned sums[N];
  UNROLL
  for (int r = 0; r < N; r++) {
    const int at = r * 32 + lane;
    const int pair = rank_pairs[min(at, PAIR_COUNT - 1)];
    const int i = pair / 256;
    const int j = pair % 256;
    sums[r] = at < PAIR_COUNT && i < left_count && j < right_count
                  ? to_ordered(left[i].value + right[j].value)
                  : 0;
  }
  const Cut cut = radix_select(sums, keep);
  int ties_left = keep - cut.above;
  int listed = 0;
  UNROLL
  for (int r = 0; r < N; r++) {
    const unsigned tied = ballot(sums[r] == cut.threshold);
    const bool kept = sums[r] > cut.threshold ||
                      (sums[r] == cut.threshold && __popc(tied & lanes_below()) < ties_left);
    const unsigned keepers = ballot(kept);
    if (kept) {
      chosen[listed + __popc(keepers & lanes_below())] = rank_pairs[r * 32 + lane];
    }
    ties_left -= __popc(tied);
    listed += __popc(keepers);
  }
  __syncwarp();
}

// Replaces `left` by the sums of the chosen pairs, ranked if another factor is to follow.
inline void fold_pairs(Ranked* left, const Ranked* right, const unsigned short* chosen, int keep,
                       int right_columns, bool rank) {
  const int first = lane_id() * PER_LANE;
  int order[PER_LANE];
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    order[r] = first + r;
  }
  if (FACTOR_COUNT > 2 && rank) {
    u64 keys[PER_LANE] = {};
    UNROLL
    for (int r = 0; r < PER_LANE; r++) {
      if (order[r] < keep) {
        const int pair = chosen[order[r]];
        keys[r] = u64(to_ordered(left[pair / 256].value + right[pair % 256].value)) << 32 |
                  unsigned(~order[r]);
      }
    }
    bitonic_sort<PADDED_K>(keys);
    UNROLL
    for (int r = 0; r < PER_LANE; r++) {
      order[r] = ~unsigned(keys[r]);
    }
  }
  Ranked folded[PER_LANE] = {};
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    if (first + r < keep) {
      const Ranked a = left[chosen[order[r]] / 256];
      const Ranked b = right[chosen[order[r]] % 256];
      const Score sum = from_float<Score>(from_ordered(to_ordered(a.value + b.value)));
      folded[r] = {to_float(sum), a.index * right_columns + b.index};
    }
  }
  __syncwarp();
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    left[first + r] = folded[r];
  }
  __syncwarp();
}

inline void store_by_slot(Score* values, int* slots, const Ranked* winners) {
  const int lane = lane_id();
  SortKey keys[PER_LANE] = {};
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    if (r * 32 + lane < K) {
      const Ranked winner = winners[r * 32 + lane];
      keys[r] =
          ~SortKey(winner.index) << HALF_BITS | score_to_ordered(from_float<Score>(winner.value));
    }
  }
  bitonic_sort<PADDED_K>(keys);
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    if (lane * PER_LANE + r < K) {
      values[lane * PER_LANE + r] = score_from_ordered(keys[r] & LOW_HALF);
      slots[lane * PER_LANE + r] = ~keys[r] >> HALF_BITS;
    }
  }
}

// `scores` is [rows / inner_rows, inner_rows, columns].
KERNEL(128)
product_key_topk(Strided<const Score, 3> scores, i64 rows, unsigned inner_rows, Score* values,
                 int* slots) {
  __shared__ Ranked ranks_of_warp[WARPS_PER_BLOCK][2][PADDED_K];
  __shared__ unsigned short chosen_of_warp[WARPS_PER_BLOCK][PADDED_K];
  const i64 row = global_warp_id();
  pdl_launch_dependents();
  if (row >= rows) {
    return;
  }
  Ranked* left = ranks_of_warp[threadIdx.x / 32][0];
  Ranked* right = ranks_of_warp[threadIdx.x / 32][1];
  unsigned short* chosen = chosen_of_warp[threadIdx.x / 32];

  int left_count = 0;
  int first_column = 0;
  NO_UNROLL
  for (int f = 0; f < FACTOR_COUNT; f++) {
    const int columns = factors[f];
    const int right_count = min(columns, K);
    const int keep = f ? min(left_count * right_count, K) : right_count;
    const Score* factor =
        scores.at(global_warp_id() / inner_rows, global_warp_id() % inner_rows, first_column);
    rank_factor(f ? right : left, factor, scores.strides[2], columns);
    if (f > 0) {
      choose_pairs(chosen, left, left_count, right, right_count, keep);
      fold_pairs(left, right, chosen, keep, columns, f + 1 < FACTOR_COUNT);
    }
    left_count = keep;
    first_column += columns;
  }
  store_by_slot(values + row * K, slots + row * K, left);
}
