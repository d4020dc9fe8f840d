// Exact product-key top-k. Each factor's best K columns are ranked, and the factors are folded in
// from the left, keeping the best K sums.
// A warp owns one row, and sorts in registers. Bound by instruction issue.
//
// Macros: those that ProductKey reads; Score (the type); SortKey (unsigned if a score and a slot
// fit in 32 bits, else u64).
#include "memory/topk/bitonic.cuh"
#include "memory/topk/factors.cuh"

constexpr int power_of_two_from(int n) { return n <= 1 ? 1 : 2 * power_of_two_from((n + 1) / 2); }

constexpr int PADDED_K = const_max(power_of_two_from(K), 32);
constexpr int PER_LANE = PADDED_K / 32;
constexpr int MAX_TILE = 256;  // columns that a warp sorts at once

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

inline SortKey column_key(Score score, int column, int columns) {
  return column < columns ? SortKey(score_to_ordered(score)) << HALF_BITS | column : 0;
}

inline Ranked ranked_column(SortKey key) {
  return {to_float(score_from_ordered(key >> HALF_BITS)), int(key & LOW_HALF)};
}

// Ranks a factor of at most 32 columns.
template <int COLUMNS>
void rank_small_factor(Ranked* ranked, const Score* scores, i64 stride) {
  const int lane = lane_id();
  SortKey keys[] = {column_key(scores[min(lane, COLUMNS - 1) * stride], lane, COLUMNS)};
  bitonic_sort<power_of_two_from(COLUMNS)>(keys);
  ranked[lane] = ranked_column(keys[0]);
}

// Ranks the best K columns of a larger one, a tile at a time.
template <int COLUMNS>
void rank_large_factor(Ranked* ranked, const Score* scores, i64 stride) {
  constexpr int TILE = const_max(PADDED_K, power_of_two_from(const_min(COLUMNS, MAX_TILE)));
  const int lane = lane_id();
  SortKey best[PER_LANE];
  NO_UNROLL
  for (int first = 0; first < COLUMNS; first += TILE) {
    Score given[TILE / 32];
    SortKey keys[TILE / 32];
    UNROLL
    for (int r = 0; r < TILE / 32; r++) {
      given[r] = scores[min(first + r * 32 + lane, COLUMNS - 1) * stride];
    }
    UNROLL
    for (int r = 0; r < TILE / 32; r++) {
      keys[r] = column_key(given[r], first + r * 32 + lane, COLUMNS);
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
    ranked[lane * PER_LANE + r] = ranked_column(best[r]);
  }
}

template <int FACTOR>
void rank_factor(Ranked* ranked, const Score* row, i64 stride) {
  constexpr int COLUMNS = ProductKey::SIZES[FACTOR];
  constexpr i64 FIRST = ProductKey::first_column(FACTOR);
  if constexpr (COLUMNS <= 32) {
    rank_small_factor<COLUMNS>(ranked, row + FIRST * stride, stride);
  } else {
    rank_large_factor<COLUMNS>(ranked, row + FIRST * stride, stride);
  }
  __syncwarp();
}

// The pairs of ranks (i, j) that can be among the best K sums of two ranked lists, as i * 256 + j.
// Those that win ties come first: the larger i + j, and then the larger i.
template <int LEFT, int RIGHT>
struct RankPairs {
  static constexpr int count() {
    int pairs = 0;
    for (int i = 0; i < LEFT; i++) {
      pairs += const_min(RIGHT, K / (i + 1));
    }
    return pairs;
  }
  static constexpr int COUNT = count();
  static constexpr int KEPT = const_min(LEFT * RIGHT, K);

  // The first ROWS by COLUMNS pairs are at least KEPT, so no sum that is kept is below their last.
  static constexpr int columns() {
    int width = 1;
    while (width < RIGHT && (width * width < KEPT || width * LEFT < KEPT)) {
      width++;
    }
    return width;
  }
  static constexpr int COLUMNS = columns();
  static constexpr int ROWS = ceil_div(KEPT, COLUMNS);

  unsigned short list[ceil_div(COUNT, 32) * 32] = {};

  constexpr RankPairs() {
    int listed = 0;
    for (int sum = K - 1; sum >= 0; sum--) {
      for (int i = const_min(sum, LEFT - 1); i >= 0 && sum - i < RIGHT; i--) {
        if ((i + 1) * (sum - i + 1) <= K) {
          list[listed++] = i * 256 + sum - i;
        }
      }
    }
  }
};

template <int LEFT, int RIGHT>
__device__ const RankPairs<LEFT, RIGHT> rank_pairs;

inline unsigned ordered_sum(const Ranked* left, const Ranked* right, int pair) {
  return to_ordered(left[pair / 256].value + right[pair % 256].value);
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

// Lists the rank pairs with the best sums, in their order in rank_pairs. Returns a value that none
// of their sums is below.
template <int LEFT, int RIGHT>
unsigned choose_pairs(unsigned short* chosen, const Ranked* left, const Ranked* right) {
  using Pairs = RankPairs<LEFT, RIGHT>;
  constexpr int N = ceil_div(Pairs::COUNT, 32);
  const int lane = lane_id();
  // Leaving out the low sums leaves the others more bits in common.
  const unsigned least = ordered_sum(left, right, (Pairs::ROWS - 1) * 256 + Pairs::COLUMNS - 1);
  int pairs[N];
  unsigned sums[N];
  UNROLL
  for (int r = 0; r < N; r++) {
    pairs[r] = rank_pairs<LEFT, RIGHT>.list[r * 32 + lane];
    const unsigned sum = ordered_sum(left, right, pairs[r]);
    sums[r] = r * 32 + lane < Pairs::COUNT && sum >= least ? sum : 0;
  }
  const Cut cut = radix_select(sums, Pairs::KEPT);
  int ties_left = Pairs::KEPT - cut.above;
  int listed = 0;
  UNROLL
  for (int r = 0; r < N; r++) {
    const unsigned tied = ballot(sums[r] == cut.threshold);
    const bool kept = sums[r] > cut.threshold ||
                      (sums[r] == cut.threshold && __popc(tied & lanes_below()) < ties_left);
    const unsigned keepers = ballot(kept);
    if (kept) {
      chosen[listed + __popc(keepers & lanes_below())] = pairs[r];
    }
    ties_left -= __popc(tied);
    listed += __popc(keepers);
  }
  __syncwarp();
  return least;
}

// Sorts places in a list by their `heights`, the largest first, and ties to the first place.
template <class Key, int KEPT>
void sort_places(int (&places)[PER_LANE], const unsigned (&heights)[PER_LANE]) {
  Key keys[PER_LANE];
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    keys[r] = Key(places[r] < KEPT ? heights[r] : 0) * PADDED_K + (PADDED_K - 1 - places[r]);
  }
  bitonic_sort<PADDED_K>(keys);
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    places[r] = PADDED_K - 1 - int(keys[r] % PADDED_K);
  }
}

// Puts the places of the chosen pairs in order of their sums. Those mostly lie near enough to
// `least` that a sum and a place fit in 32 bits, which halves the work.
template <int KEPT>
void rank_chosen(int (&places)[PER_LANE], const Ranked* left, const Ranked* right,
                 const unsigned short* chosen, unsigned least) {
  unsigned heights[PER_LANE];
  bool too_high = false;
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    heights[r] = ordered_sum(left, right, chosen[min(places[r], KEPT - 1)]) - least;
    too_high |= heights[r] > ~0u / PADDED_K;
  }
  if (ballot(too_high)) {
    sort_places<u64, KEPT>(places, heights);
  } else {
    sort_places<unsigned, KEPT>(places, heights);
  }
}

// Folds FACTOR and those after it into `left`, which holds the LEFT best sums of those before.
template <int FACTOR, int LEFT>
void fold_factors(Ranked* left, Ranked* right, unsigned short* chosen, const Score* row,
                  i64 stride) {
  if constexpr (FACTOR < ProductKey::FACTORS) {
    constexpr int COLUMNS = ProductKey::SIZES[FACTOR];
    constexpr int RIGHT = const_min(COLUMNS, K);
    constexpr int KEPT = RankPairs<LEFT, RIGHT>::KEPT;
    rank_factor<FACTOR>(right, row, stride);
    const unsigned least = choose_pairs<LEFT, RIGHT>(chosen, left, right);

    const int first = lane_id() * PER_LANE;
    int places[PER_LANE];
    UNROLL
    for (int r = 0; r < PER_LANE; r++) {
      places[r] = first + r;
    }
    if constexpr (FACTOR + 1 < ProductKey::FACTORS) {
      rank_chosen<KEPT>(places, left, right, chosen, least);
    }
    Ranked folded[PER_LANE];
    UNROLL
    for (int r = 0; r < PER_LANE; r++) {
      const int pair = chosen[min(places[r], KEPT - 1)];
      const Score sum = from_float<Score>(from_ordered(ordered_sum(left, right, pair)));
      folded[r] = {to_float(sum), left[pair / 256].index * COLUMNS + right[pair % 256].index};
    }
    __syncwarp();
    UNROLL
    for (int r = 0; r < PER_LANE; r++) {
      left[first + r] = folded[r];
    }
    __syncwarp();
    fold_factors<FACTOR + 1, KEPT>(left, right, chosen, row, stride);
  }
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

  const Score* given = scores.at(global_warp_id() / inner_rows, global_warp_id() % inner_rows);
  rank_factor<0>(left, given, scores.strides[2]);
  constexpr int RANKED = const_min(ProductKey::SIZES[0], K);
  fold_factors<1, RANKED>(left, right, chosen, given, scores.strides[2]);
  store_by_slot(values + row * K, slots + row * K, left);
}
