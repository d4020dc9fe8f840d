// The recurrence itself, token by token, for requests of a few tokens.
// A block owns LANES * VEC columns of one head of one request; each group of LANES lanes owns some
// of the token's rows. All rows are fetched at once, and only a row that is both written and read
// is fetched again. Bound by two trips to GPU memory at small batches, and by its bandwidth at large.
// A draft token writes only its delta. Later tokens redo its writes on the rows that they fetch.
// Macros: WRITES, READS; Bank, Value; VEC, LANES; Row and the input types of admit.cu; LOCATED;
// ONE_TOKEN (T is 1); DRAFTS and Count (there is a `commit`).
#include "memory/place.cuh"

constexpr int THREADS = 256, GROUPS = THREADS / LANES, SLAB = LANES * VEC;
constexpr int OWN_WRITES = (WRITES - 1) / GROUPS + 1, OWN_READS = (READS - 1) / GROUPS + 1;
constexpr unsigned SKIPPED = ~0u;  // the delta of a draft with a bad slot: no arithmetic gives this NaN
using Piece = Vec<Bank, VEC>;

// Leaves each warp's sum of x for every column of the slab.
void share(float (*partial)[SLAB], float* x) {
  fold<VEC, LANES>(x);
  const int first = threadIdx.x % LANES * VEC + fold_start<VEC, LANES>();
  if (VEC * LANES >= 32 || lane_index() / LANES % at_least(32 / SLAB, 1) == 0) {
    UNROLL for (int i = 0; i < FOLDED<VEC, LANES>; i++) partial[threadIdx.x / 32][first + i] = x[i];
  }
}

float total(float (*partial)[SLAB], int column) {
  float sum = 0.f;
  UNROLL for (int warp = 0; warp < THREADS / 32; warp++) sum += partial[warp][column];
  return sum;
}

// With LOCATED there are blocks for every token, and those of a request's first token do its work.
KERNEL(THREADS, WRITES + READS > 128 ? 1 : LANES == 8 ? 4 : 2)
decode(Strided<Bank, 3> pool, Strided<const Row, 1> rows, const Place* places, Strided<const WriteSlot, 4> k_idx,
       Strided<const Key, 4> k, Strided<const Value, 4> v, Strided<const Beta, 3> beta, Strided<const Gate, 4> g,
       Strided<const ReadSlot, 4> q_idx, Strided<const Query, 4> q, Strided<Value, 3> y, int T, int H, int S, int D,
       int W, int R, i64 pool_rows, i64 pad_row, Strided<const Count, 1> commit, Strided<float, 3> deltas) {
  follow_previous_kernel();
  __shared__ __align__(16) float partial[THREADS / 32][SLAB], delta[SLAB];
  __shared__ int written[OWN_WRITES * GROUPS];
  const unsigned slabs = (D - 1) / SLAB + 1, job = blockIdx.x / slabs, unit = job / H;
  const int h = job % H, group = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const int column = blockIdx.x % slabs * SLAB + lane * VEC, own = blockIdx.x % slabs * SLAB + threadIdx.x;
  const bool inside = column < D, owner = threadIdx.x < SLAB && own < D;
#if LOCATED
  const Place place = places[unit];
  const int b = unit / T, begin = unit % T, end = place.home < 0 ? begin + 1 : min(place.end, T), home = place.home;
  const int committed = place.committed;
  if (home >= 0 && begin != place.begin) return;
#else
  const int b = unit, begin = 0, end = ONE_TOKEN ? 1 : T, owned = home_of(rows(b), pool_rows, pad_row);
  const i64 committed = DRAFTS ? commit(b) : end;
  const int home = owned >= 0 && u64(committed) > end ? INVALID : owned;
#endif
  const auto row = [&](i64 slot) { return pool.at(max(home, 0), h, slot) + column; };

  // Fetches into L2 what token t needs, and the slots of the token after it.
  const auto prefetch = [&](int t) {
    const int after = min(t + 1, end - 1), first = column - lane * VEC, last = min(first + SLAB, D) - 1;
    NO_UNROLL for (int n = threadIdx.x; n < W + R; n += THREADS) {
      const u64 slot = n < W ? i64(k_idx(b, t, h, n)) : i64(q_idx(b, t, h, n - W));
      if (n < W) prefetch_to_l2(k_idx.at(b, after, h, n)), prefetch_to_l2(k.at(b, t, h, n)),
          prefetch_to_l2(g.at(b, t, h, n));
      else prefetch_to_l2(q_idx.at(b, after, h, n - W)), prefetch_to_l2(q.at(b, t, h, n - W));
      if (n < 2) prefetch_to_l2(v.at(b, t, h, n ? last : first)), prefetch_to_l2(beta.at(b, t, h));
      if (slot < S) for (int c = first; c <= last; c += 128 / sizeof(Bank)) prefetch_to_l2(row(slot) + (c - column));
    }
  };

  // Applies to `pieces` what draft token t wrote to their slots, rounding as the pool would.
  const auto redo = [&](int t, auto& pieces, const auto& slots, int count) {
    int theirs[WRITES / LANES];
    UNROLL for (int j = 0; j < WRITES / LANES; j++) theirs[j] = k_idx(b, t, h, min(j * LANES + lane, W - 1));
    UNROLL for (int i = 0; i < sizeof(pieces) / sizeof(Piece); i++) {
      int own = -1;
      UNROLL for (int j = 0; j < WRITES / LANES; j++) if (theirs[j] == int(slots[i]))
        own = min(j * LANES + lane, W - 1);
      const unsigned finders = ballot(own >= 0);
      if (!finders) continue;
      const unsigned near = finders >> lane_index() / LANES * LANES & ((1 << LANES) - 1);
      const int n = from_lane(own, lane_index() / LANES * LANES + __ffs(near) - 1);
      if (!near || !inside || i * GROUPS + group >= count) continue;
      const float key = to_float(k(b, t, h, n)), decay = expf(to_float(g(b, t, h, n))),
          *delta = deltas.at(b, t, h) + column;
      if (__float_as_uint(delta[0]) == SKIPPED) continue;
      float x[VEC];
      UNROLL for (int c = 0; c < VEC; c++) x[c] = fmaf(key, delta[c], decay * pieces[i][c]);
      pieces[i].set(x);
    }
  };

  _Pragma("unroll 1") for (int t = begin; t < end; t++) {
    // Unused places repeat the last entry, so that these loads need no branch.
    i64 write_slot[OWN_WRITES], read_slot[OWN_READS];
    float key[OWN_WRITES], decay[OWN_WRITES], query[OWN_READS];
    UNROLL for (int i = 0; i < OWN_WRITES; i++) {
      const int n = min(i * GROUPS + group, W - 1);
      write_slot[i] = k_idx(b, t, h, n), key[i] = to_float(k(b, t, h, n)), decay[i] = to_float(g(b, t, h, n));
    }
    UNROLL for (int i = 0; i < OWN_READS; i++) {
      const int n = min(i * GROUPS + group, R - 1);
      read_slot[i] = q_idx(b, t, h, n), query[i] = to_float(q(b, t, h, n));
    }
    const float rate = to_float(beta(b, t, h)), value = to_float(v(b, t, h, min(own, D - 1)));

    const bool is_draft = DRAFTS && t >= committed && home >= 0;
    Piece writes[OWN_WRITES], reads[OWN_READS];
    bool bad_write = home < 0, bad_read = false;
    UNROLL for (int i = 0; i < OWN_WRITES; i++) {
      bad_write |= u64(write_slot[i]) >= S;
      writes[i].load_once(row(write_slot[i]), inside && !bad_write && i * GROUPS + group < W);
      if (lane == 0) written[i * GROUPS + group] = write_slot[i];
    }
    UNROLL for (int i = 0; i < OWN_READS; i++) {
      bad_read |= u64(read_slot[i]) >= S;
      reads[i].load_once(row(read_slot[i]), inside && home >= 0 && !bad_read && i * GROUPS + group < R);
    }
    if (!ONE_TOKEN && t + 1 < end && home >= 0) prefetch(t + 1);
    if (__syncthreads_or(bad_write)) {
      if (owner) y.at(b, t, h)[own] = from_float<Value>(filler(home < 0 ? home : INVALID));
      if (owner && is_draft) deltas.at(b, t, h)[own] = __uint_as_float(SKIPPED);
      continue;
    }
    if (is_draft) NO_UNROLL for (int earlier = committed; earlier < t; earlier++) redo(earlier, writes, write_slot, W);
    bool stale[OWN_READS] = {};
    if (!is_draft) UNROLL for (int i = 0; i < OWN_READS; i++) {
      bool found = false;
      UNROLL for (int n = 0; n < OWN_WRITES * GROUPS; n += LANES) found |= written[n + lane] == int(read_slot[i]);
      stale[i] = ballot(found) >> lane_index() / LANES * LANES << (32 - LANES);
    }

    float sum[VEC] = {};
    UNROLL for (int i = 0; i < OWN_WRITES; i++) {
      decay[i] = expf(decay[i]);
      UNROLL for (int c = 0; c < VEC; c++) sum[c] += key[i] * decay[i] * writes[i][c];
    }
    share(partial, sum);
    __syncthreads();
    if (threadIdx.x < SLAB) delta[threadIdx.x] = rate * (value - total(partial, threadIdx.x));
    if (owner && is_draft) deltas.at(b, t, h)[own] = delta[threadIdx.x];
    __syncthreads();
    if (!is_draft) UNROLL for (int i = 0; i < OWN_WRITES; i++) {
      UNROLL for (int c = 0; c < VEC; c++) sum[c] = fmaf(key[i], delta[lane * VEC + c], decay[i] * writes[i][c]);
      if (inside && i * GROUPS + group < W) Piece::store(row(write_slot[i]), sum);
    }
    bad_read = __syncthreads_or(bad_read);

    UNROLL for (int i = 0; i < OWN_READS; i++)
      reads[i].load_once(row(read_slot[i]), stale[i] && inside && !bad_read && i * GROUPS + group < R);
    if (is_draft) NO_UNROLL for (int earlier = committed; earlier <= t; earlier++) redo(earlier, reads, read_slot, R);
    UNROLL for (int c = 0; c < VEC; c++) sum[c] = 0.f;
    UNROLL for (int i = 0; i < OWN_READS; i++) UNROLL for (int c = 0; c < VEC; c++) sum[c] += query[i] * reads[i][c];
    share(partial, sum);
    __syncthreads();
    if (owner) y.at(b, t, h)[own] = from_float<Value>(bad_read ? not_a_number() : total(partial, threadIdx.x));
  }
}
