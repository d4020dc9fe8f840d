// Exact product-key top-k, one warp for each row, sorting in registers. Bound by instruction issue.
// Macros: Score; K; FACTORS (a list); Key (unsigned if a score and a slot fit in 32 bits, else u64);
// KEPT (a power of two, at least K and 32); TILE (columns sorted at once, a power of two from KEPT);
// PAIRS (the rank pairs i * 256 + j that can win, those that win ties first).
#include "memory/place.cuh"

__device__ const int factors[] = {FACTORS};
__device__ const unsigned short rank_pairs[] = {PAIRS};
constexpr int FACTOR_COUNT = sizeof(factors) / sizeof(int), PAIR_COUNT = sizeof(rank_pairs) / 2;
constexpr int HALF = sizeof(Key) * 4;  // a key is an ordered score above an index, or the reverse
constexpr Key LOW = (Key(1) << HALF) - 1;

// Unsigned integers in the order of the floats, with NaN as -inf. Zero is below them all.
inline unsigned to_ordered(float x) {
  const unsigned bits = x == x ? __float_as_uint(x) : 0xff800000u;
  return bits ^ (int(bits) >> 31 | 0x80000000u);
}
inline float from_ordered(unsigned x) { return __uint_as_float(x ^ (int(~x) >> 31 | 0x80000000u)); }

inline unsigned to_half_key(Score x) {
  unsigned bits = 0;
  memcpy(&bits, &x, sizeof x);
  if (to_float(x) != to_float(x)) bits = pack(Score{}, __uint_as_float(0xff800000u), 0.f);
  constexpr unsigned SIGN = 1u << (sizeof(Score) * 8 - 1);
  return bits ^ (bits & SIGN ? SIGN * 2 - 1 : SIGN);
}
inline Score from_half_key(unsigned key) {
  constexpr unsigned SIGN = 1u << (sizeof(Score) * 8 - 1);
  key ^= key & SIGN ? SIGN : SIGN * 2 - 1;
  Score x;
  memcpy(&x, &key, sizeof x);
  return x;
}

// One step of a bitonic network over the warp's 32 * N keys, where x[r] is key lane * N + r.
// Key i meets key i ^ MASK, and the larger goes first.
template <int MASK, class T, int N> void exchange(T (&x)[N]) {
  T other[N];
  UNROLL for (int r = 0; r < N; r++) other[r] = MASK < N ? x[r ^ MASK % N] : from_xor(x[r ^ MASK % N], MASK / N);
  constexpr int TOP = MASK & ~(MASK >> 1);
  UNROLL for (int r = 0; r < N; r++)
    x[r] = (TOP < N ? r & TOP : lane_index() & TOP / N) ? min(x[r], other[r]) : max(x[r], other[r]);
}

// Orders each bitonic run of 2 * STEP keys.
template <int STEP, class T, int N> void settle(T (&x)[N]) {
  if constexpr (STEP > 0) exchange<STEP>(x), settle<STEP / 2>(x);
}

// Orders each run of KEPT keys.
template <int SIZE = 2, class T, int N> void sort_descending(T (&x)[N]) {
  if constexpr (SIZE <= KEPT) exchange<SIZE - 1>(x), settle<SIZE / 4>(x), sort_descending<SIZE * 2>(x);
}

// Merges the ordered runs in pairs, keeping the better half of each pair, until one is left. Going
// through shared memory spreads what is kept over all the lanes.
template <int N> void keep_best(Key (&best)[KEPT / 32], const Key (&x)[N]) {
  if constexpr (N == KEPT / 32) {
    UNROLL for (int r = 0; r < N; r++) best[r] = x[r];
  } else {
    __shared__ __align__(16) Key exchanged[WARPS][32 * N];
    Key *all = exchanged[threadIdx.x / 32], kept[N / 2];
    __syncwarp();
    UNROLL for (int r = 0; r < N; r++) all[lane_index() * N + r] = x[r];
    __syncwarp();
    const unsigned own = lane_index() * N / 2, first = own / KEPT * 2 * KEPT + own % KEPT,
        mirror = first ^ (2 * KEPT - N / 2);
    UNROLL for (int r = 0; r < N / 2; r++) kept[r] = max(all[first + r], all[mirror + N / 2 - 1 - r]);
    settle<KEPT / 2>(kept), keep_best(best, kept);
  }
}

struct alignas(8) Ranked { float value; int index; };

// Ranks a factor's best K columns.
void rank_factor(Ranked* ranked, const Score* scores, i64 stride, int columns) {
  constexpr int N = KEPT / 32, EACH = TILE / 32;
  const int lane = lane_index();
  Key best[N];
  for (int base = 0; base < columns; base += TILE) {
    Score given[EACH];
    Key tile[EACH], top[N];
    UNROLL for (int r = 0; r < EACH; r++) given[r] = scores[min(base + r * 32 + lane, columns - 1) * stride];
    UNROLL for (int r = 0; r < EACH; r++) {
      const int column = base + r * 32 + lane;
      tile[r] = column < columns ? Key(to_half_key(given[r])) << HALF | column : 0;
    }
    sort_descending(tile), keep_best(top, tile);
    if (base == 0) {
      UNROLL for (int r = 0; r < N; r++) best[r] = top[r];
    } else {
      UNROLL for (int r = 0; r < N; r++) best[r] = max(best[r], from_xor(top[N - 1 - r], 31));
      settle<KEPT / 2>(best);
    }
  }
  UNROLL for (int r = 0; r < N; r++)
    if (lane * N + r < K) ranked[lane * N + r] = {to_float(from_half_key(best[r] >> HALF)), int(best[r] & LOW)};
  __syncwarp();
}

// Lists the `keep` rank pairs with the best sums, in their order in rank_pairs.
void choose_pairs(unsigned short* chosen, const Ranked* left, int lefts, const Ranked* right, int rights, int keep) {
  constexpr int N = (PAIR_COUNT - 1) / 32 + 1;
  const int lane = lane_index();
  unsigned sums[N];
  UNROLL for (int r = 0; r < N; r++) {
    const int at = r * 32 + lane, pair = rank_pairs[min(at, PAIR_COUNT - 1)], i = pair / 256, j = pair % 256;
    sums[r] = at < PAIR_COUNT && i < lefts && j < rights ? to_ordered(left[i].value + right[j].value) : 0;
  }
  // Bit by bit, find the lowest sum that is kept, or a cut with exactly `keep` sums above it.
  // Bits in which all the sums agree, which are most for 16-bit scores, need no trial.
  unsigned in_all = ~0u, in_any = 0;
  UNROLL for (int r = 0; r < N; r++) in_all &= sums[r] ? sums[r] : ~0u, in_any |= sums[r];
  unsigned cut = __reduce_and_sync(ALL_LANES, in_all);
  int above = 0;
  for (unsigned open = __reduce_or_sync(ALL_LANES, in_any) ^ cut, bit; open && above < keep; open ^= bit) {
    bit = 1u << (31 - __clz(open));
    int count = 0;
    UNROLL for (int r = 0; r < N; r++) count += sums[r] >= (cut | bit);
    count = __reduce_add_sync(ALL_LANES, count);
    if (count > keep) cut |= bit; else above = count;
    if (count == keep) cut = (cut | bit) - 1;
  }
  int ties = keep - above, listed = 0;
  UNROLL for (int r = 0; r < N; r++) {
    const unsigned tied = ballot(sums[r] == cut);
    const bool kept = sums[r] > cut || (sums[r] == cut && __popc(tied & lanes_below()) < ties);
    const unsigned keepers = ballot(kept);
    if (kept) chosen[listed + __popc(keepers & lanes_below())] = rank_pairs[r * 32 + lane];
    ties -= __popc(tied), listed += __popc(keepers);
  }
  __syncwarp();
}

KERNEL(128)
topk(Strided<const Score, 3> scores, i64 rows, unsigned inner, Score* values, int* slots) {
  constexpr int N = KEPT / 32;
  __shared__ Ranked shared_ranks[WARPS][2][KEPT];
  __shared__ unsigned short shared_chosen[WARPS][KEPT];
  const i64 row = warp_index();
  follow_previous_kernel();
  if (row >= rows) return;
  const int lane = lane_index();
  Ranked *left = shared_ranks[threadIdx.x / 32][0], *right = shared_ranks[threadIdx.x / 32][1];
  unsigned short* chosen = shared_chosen[threadIdx.x / 32];

  int lefts = 0;
  _Pragma("unroll 1") for (int f = 0, offset = 0; f < FACTOR_COUNT; offset += factors[f++]) {
    const int columns = factors[f], rights = min(columns, K), keep = f ? min(lefts * rights, K) : rights;
    rank_factor(f ? right : left, scores.at(warp_index() / inner, warp_index() % inner, offset), scores.strides[2],
        columns);
    if (f > 0) {
      choose_pairs(chosen, left, lefts, right, rights, keep);
      int order[N];
      UNROLL for (int r = 0; r < N; r++) order[r] = lane * N + r;
      if (FACTOR_COUNT > 2 && f + 1 < FACTOR_COUNT) {  // the next fold needs these ranked
        u64 keys[N] = {};
        UNROLL for (int r = 0; r < N; r++) if (order[r] < keep) {
          const int pair = chosen[order[r]];
          keys[r] = u64(to_ordered(left[pair / 256].value + right[pair % 256].value)) << 32 | unsigned(~order[r]);
        }
        sort_descending(keys);
        UNROLL for (int r = 0; r < N; r++) order[r] = ~unsigned(keys[r]);
      }
      Ranked folded[N] = {};
      UNROLL for (int r = 0; r < N; r++) if (lane * N + r < keep) {
        const Ranked a = left[chosen[order[r]] / 256], b = right[chosen[order[r]] % 256];
        const Score sum = from_float<Score>(from_ordered(to_ordered(a.value + b.value)));
        folded[r] = {to_float(sum), a.index * columns + b.index};
      }
      __syncwarp();
      UNROLL for (int r = 0; r < N; r++) left[lane * N + r] = folded[r];
      __syncwarp();
    }
    lefts = keep;
  }

  Key keys[N] = {};
  UNROLL for (int r = 0; r < N; r++) if (r * 32 + lane < K) {
    const Ranked winner = left[r * 32 + lane];
    keys[r] = ~Key(winner.index) << HALF | to_half_key(from_float<Score>(winner.value));
  }
  sort_descending(keys);
  UNROLL for (int r = 0; r < N; r++) if (lane * N + r < K) {
    values[row * K + lane * N + r] = from_half_key(keys[r] & LOW);
    slots[row * K + lane * N + r] = ~keys[r] >> HALF;
  }
}

// Adds each value's gradient to its column of every factor, into zeros. One warp for each row.
KERNEL(128)
topk_backward(Strided<const Score, 2> d_values, const int* slots, i64 rows, Strided<Score, 1> d_scores) {
  constexpr int N = (K - 1) / 32 + 1;
  __shared__ Ranked shared_terms[WARPS][K];
  const i64 row = warp_index();
  if (row >= rows) return;
  const int lane = lane_index();
  Ranked* terms = shared_terms[threadIdx.x / 32];
  unsigned rest[N];
  UNROLL for (int r = 0; r < N; r++) {
    const int n = min(r * 32 + lane, K - 1);
    rest[r] = slots[row * K + n];
    if (n == r * 32 + lane) terms[n].value = to_float(d_values(row, n));
  }
  int offset = 0;
  for (int f = 0; f < FACTOR_COUNT; f++) offset += factors[f];
  for (int f = FACTOR_COUNT - 1; f >= 0; f--) {
    int column[N];
    float sum[N] = {};
    offset -= factors[f];
    UNROLL for (int r = 0; r < N; r++) {
      column[r] = rest[r] % factors[f], rest[r] /= factors[f];
      if (r * 32 + lane < K) terms[r * 32 + lane].index = column[r];
    }
    __syncwarp();
    // Lanes that share a column store the same sum.
    _Pragma("unroll 8") for (int n = 0; n < K; n++) {
      const Ranked term = terms[n];
      UNROLL for (int r = 0; r < N; r++) if (term.index == column[r]) sum[r] += term.value;
    }
    UNROLL for (int r = 0; r < N; r++) d_scores.at(row)[offset + column[r]] = from_float<Score>(sum[r]);
    __syncwarp();
  }
}
