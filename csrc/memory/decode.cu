// The recurrence itself, token by token, for requests of a few tokens.
// A block owns LANES * VEC columns of one head of one request; each group of LANES lanes owns some
// of the token's rows. All rows are fetched at once, but for those that the token both writes and
// reads. Bound by two trips to GPU memory at small batches, and by its bandwidth at large.
// A draft token writes only its delta. Later tokens redo its writes on the rows that they fetch.
// Macros: WRITES, READS; Bank, Value; VEC, LANES; Row and the input types of admit.cu; LOCATED;
// ONE_TOKEN (T is 1); DRAFTS and Count (there is a `commit`).
#include "memory/place.cuh"

constexpr int THREADS = 256, GROUPS = THREADS / LANES, SLAB = LANES * VEC;
constexpr int OWN_WRITES = WRITES / GROUPS, OWN_READS = READS / GROUPS;
constexpr unsigned SKIPPED = ~0u;  // the delta of a draft with a bad slot: no arithmetic gives this NaN
constexpr int MARK_WORDS = 2048;   // bits for the slots written so far; slots may share one
using Piece = Vec<Bank, VEC>;

// One of a token's writes or reads. An unused place has no slot and no weight.
// `seen` is set if the slot may have been written before in this launch.
struct alignas(16) Entry { int slot; float weight, decay; unsigned seen; };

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
  __shared__ __align__(16) float partial[THREADS / 32][SLAB], delta[SLAB];
  __shared__ Entry write_entries[WRITES], read_entries[READS];
  __shared__ unsigned marks[MARK_WORDS];
  UNROLL for (int i = 0; i < MARK_WORDS; i += THREADS) marks[i + threadIdx.x] = 0;
  const unsigned slabs = (D - 1) / SLAB + 1, job = blockIdx.x / slabs, unit = job / H;
  const unsigned h = job % H;
  const int group = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const int column = blockIdx.x % slabs * SLAB + lane * VEC, own = blockIdx.x % slabs * SLAB + threadIdx.x;
  const bool inside = column < D, owner = threadIdx.x < SLAB && own < D;
  const unsigned b = LOCATED ? unit / T : unit;
  const int begin = LOCATED ? unit % T : 0;

  // The first threads each bring one of a token's writes, and the last ones one of its reads. The
  // others repeat an entry, and nothing is converted yet, so that no load waits for another.
  const int w = threadIdx.x, r = THREADS - 1 - threadIdx.x;
  struct Given { WriteSlot write_slot; ReadSlot read_slot; Key key; Query query; Gate gate; Beta rate; Value value; };
  const auto bring = [&](unsigned t) -> Given {
    const unsigned n = min(w, W - 1), m = min(r, R - 1), c = min(own, D - 1);
    return {k_idx(b, t, h, n), q_idx(b, t, h, m), k(b, t, h, n), q(b, t, h, m),
            g(b, t, h, n), beta(b, t, h), v(b, t, h, c)};
  };
  follow_previous_kernel();
  Given next = bring(begin);
#if LOCATED
  const Place place = places[unit];
  const int end = place.home < 0 ? begin + 1 : min(place.end, T), home = place.home;
  const int committed = place.committed;
  if (home >= 0 && begin != place.begin) return;
#else
  const int end = ONE_TOKEN ? 1 : T, owned = home_of(rows(b), pool_rows, pad_row);
  const i64 count = DRAFTS ? commit(b) : end;
  const int home = owned >= 0 && u64(count) > end ? INVALID : owned, committed = count;
#endif
  __syncthreads();  // the marks are clear
  Bank* const bank = pool.at(max(home, 0), h) + column;
  const auto row = [&](unsigned slot) { return bank + slot * pool.strides[2]; };
  const auto marks_of = [&](int slot) -> unsigned& { return marks[slot >> 5 & MARK_WORDS - 1]; };

  // Applies to `piece` what the draft tokens before `stop` wrote to `slot`, rounding as the pool would.
  const auto redo = [&](Piece& piece, int slot, bool wanted, int stop) {
    if (ballot(wanted)) NO_UNROLL for (int t = committed; t < stop; t++) {
      int n = -1;
      UNROLL for (int j = 0; j < WRITES; j += LANES) if (k_idx(b, t, h, min(j + lane, W - 1)) == slot) n = j + lane;
      UNROLL for (int step = 1; step < LANES; step *= 2) n = max(n, from_xor(n, step));
      if (n < 0 || !wanted || !inside) continue;
      n = min(n, W - 1);
      const float key = to_float(k(b, t, h, n)), decay = expf(to_float(g(b, t, h, n)));
      const float* delta = deltas.at(b, t, h) + column;
      if (__float_as_uint(delta[0]) == SKIPPED) continue;
      float x[VEC];
      UNROLL for (int c = 0; c < VEC; c++) x[c] = fmaf(key, delta[c], decay * piece[c]);
      piece.set(x);
    }
  };

  NO_UNROLL for (int t = begin; t < end; t++) {
    const bool is_draft = DRAFTS && t >= committed && home >= 0;
    const bool bad_write = u64(next.write_slot) >= S, bad_read = u64(next.read_slot) >= S;
    const float rate = to_float(next.rate), value = to_float(next.value);
    Entry write = {-1}, read = {-1};
    if (w < W) {
      write = {int(next.write_slot), to_float(next.key), expf(to_float(next.gate))};
      write.seen = atomicOr(&marks_of(write.slot), 1u << (write.slot & 31)) >> (write.slot & 31) & 1;
    }
    if (r < R && !bad_read) read = {int(next.read_slot), to_float(next.query)};
    if (w < WRITES) write_entries[w] = write;
    if (r < READS) read_entries[r] = read;
    if (!ONE_TOKEN && t + 1 < end) next = bring(t + 1);
    if (__syncthreads_or(bad_write) || home < 0) {
      if (owner) y.at(b, t, h)[own] = from_float<Value>(filler(home < 0 ? home : INVALID));
      if (owner && is_draft) deltas.at(b, t, h)[own] = __uint_as_float(SKIPPED);
      continue;
    }

    const Entry *writes = write_entries + group * OWN_WRITES, *reads = read_entries + group * OWN_READS;
    Piece write_rows[OWN_WRITES], read_rows[OWN_READS];
    bool stale[OWN_READS];
    UNROLL for (int i = 0; i < OWN_WRITES; i++)
      write_rows[i].load_once(row(writes[i].slot), inside && writes[i].slot >= 0);
    UNROLL for (int i = 0; i < OWN_READS; i++) {
      const int slot = reads[i].slot;
      stale[i] = slot >= 0 && marks_of(slot) >> (slot & 31) & 1;
      read_rows[i].load_once(row(slot), inside && slot >= 0 && (is_draft || !stale[i]));
    }

    float sum[VEC] = {};
    UNROLL for (int i = 0; i < OWN_WRITES; i++) {
      if (is_draft) redo(write_rows[i], writes[i].slot, writes[i].seen, t);
      UNROLL for (int c = 0; c < VEC; c++) sum[c] += writes[i].weight * writes[i].decay * write_rows[i][c];
    }
    share(partial, sum);
    const bool any_bad_read = __syncthreads_or(bad_read);
    if (threadIdx.x < SLAB) delta[threadIdx.x] = rate * (value - total(partial, threadIdx.x));
    if (owner && is_draft) deltas.at(b, t, h)[own] = delta[threadIdx.x];
    __syncthreads();
    if (!is_draft) {
      UNROLL for (int i = 0; i < OWN_WRITES; i++) {
        UNROLL for (int c = 0; c < VEC; c++)
          sum[c] = fmaf(writes[i].weight, delta[lane * VEC + c], writes[i].decay * write_rows[i][c]);
        if (inside && writes[i].slot >= 0) Piece::store(row(writes[i].slot), sum);
      }
      __syncthreads();
      UNROLL for (int i = 0; i < OWN_READS; i++) read_rows[i].load_once(row(reads[i].slot), inside && stale[i]);
    }

    UNROLL for (int c = 0; c < VEC; c++) sum[c] = 0.f;
    UNROLL for (int i = 0; i < OWN_READS; i++) {
      if (is_draft) redo(read_rows[i], reads[i].slot, stale[i], t + 1);
      UNROLL for (int c = 0; c < VEC; c++) sum[c] += reads[i].weight * read_rows[i][c];
    }
    share(partial, sum);
    __syncthreads();
    if (owner) y.at(b, t, h)[own] = from_float<Value>(any_bad_read ? not_a_number() : total(partial, threadIdx.x));
  }
}
