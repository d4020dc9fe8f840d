// The gated delta rule itself, token by token, for requests of a few tokens.
//
// A block owns a slab of LANES * VEC columns of one head of one request. Each group of LANES lanes
// owns some of the token's rows. All rows are fetched at once, but for those that the token both
// writes and reads. A draft token (speculative decoding) stores only its delta, and later tokens
// replay its writes on the rows that they fetch.
// Bound by two trips to GPU memory at small batches, and by its bandwidth at large.
//
// Macros: WRITES, READS (W and R, padded to 32s: memory_write has no reads, and no `y`); Bank, Row,
// Count and the input types of prepare/pack_entries.cu; VEC, LANES; RAGGED (there are `sequences`);
// ONE_TOKEN (T is 1); DRAFTS (there is a `commit`); COMPACT (`pool` is a heap, with a stride only
// between its rows); Initial (the type of its initial bank).
#include "common/sequence.cuh"
#include "memory/compact/places.cuh"

constexpr int THREADS = 256;
constexpr int GROUPS = THREADS / LANES;
constexpr int SLAB = LANES * VEC;
constexpr int OWN_WRITES = WRITES / GROUPS;
constexpr int OWN_READS = READS / GROUPS;

// The fewer rows a thread holds in registers, the more blocks share an SM.
constexpr int BLOCKS_PER_SM = WRITES + READS > 128 ? 1 : LANES == 8 ? 4 : 2;

// The delta of a draft with a bad slot. No arithmetic gives this NaN.
constexpr unsigned SKIPPED_DELTA = ~0u;

using RowVector = Vec<Bank, VEC>;

// One of a token's writes or reads. An unused place has a slot of -1 and no weight.
struct alignas(16) Entry {
  int slot;
  float weight;
  float decay;
  unsigned maybe_written;  // by an earlier token of this launch
};

// A Bloom filter, with one hash, of the slots that this launch has written.
struct WrittenSlots {
  static constexpr int WORDS = 2048;
  unsigned words[WORDS];

  void clear() {
    UNROLL
    for (int i = 0; i < WORDS; i += THREADS) {
      words[i + threadIdx.x] = 0;
    }
  }
  unsigned& word_of(int slot) { return words[slot >> 5 & (WORDS - 1)]; }
  bool may_contain(int slot) { return word_of(slot) >> (slot & 31) & 1; }

  // Returns what `may_contain` would have.
  unsigned insert(int slot) {
    return atomicOr(&word_of(slot), 1u << (slot & 31)) >> (slot & 31) & 1;
  }
};

// Sums a value for each column of the slab over all the groups, with a barrier between the halves.
struct alignas(16) ColumnSums {
  float of_warp[THREADS / 32][SLAB];

  void contribute(float (&x)[VEC]) {
    using Reduce = ReduceScatter<VEC, LANES>;
    Reduce::run(x);
    const int first = threadIdx.x % LANES * VEC + Reduce::first();
    if (SLAB >= 32 || lane_id() / LANES % const_max(32 / SLAB, 1) == 0) {
      UNROLL
      for (int i = 0; i < Reduce::KEPT; i++) {
        of_warp[threadIdx.x / 32][first + i] = x[i];
      }
    }
  }

  float total(int column) const {
    float sum = 0.f;
    UNROLL
    for (int warp = 0; warp < THREADS / 32; warp++) {
      sum += of_warp[warp][column];
    }
    return sum;
  }
};

struct SharedStorage {
  ColumnSums sums;
  alignas(16) float delta[SLAB];
  Entry writes[WRITES];
  Entry reads[const_max(READS, 1)];
  WrittenSlots written;
  Source write_sources[COMPACT ? WRITES : 1];
  Source read_sources[COMPACT ? const_max(READS, 1) : 1];
};

// Where a compact pool's slots lie, as compact/place_decodes.cu found. Absent for a dense pool.
struct Sources {
  Strided<const int, 3> of_writes;    // [B, T, H, W]
  Strided<const int, 3> of_reads;     // [B, T, H, R]
  Strided<const Initial, 2> initial;  // [H, S, D]
};

// A thread's share of one token, as it was given. Converting it would wait for the loads.
struct Fetched {
  WriteSlot write_slot;
  ReadSlot read_slot;
  Key key;
  Query query;
  Gate gate;
  Beta beta;
  Value value;
  Source write_source;
  Source read_source;
};

// The tokens of one head of one row of the batch.
struct Inputs {
  const Strided<const WriteSlot, 4>& k_idx;
  const Strided<const Key, 4>& k;
  const Strided<const Value, 4>& v;
  const Strided<const Beta, 3>& beta;
  const Strided<const Gate, 4>& g;
  const Strided<const ReadSlot, 4>& q_idx;
  const Strided<const Query, 4>& q;
  const Sources& sources;
  unsigned b, h;
  int S, D, W, R;

  // The first threads each fetch one of a token's writes, and the last ones one of its reads.
  static int own_write() { return threadIdx.x; }
  static int own_read() { return THREADS - 1 - threadIdx.x; }

  // Starts what `fetch` will read into L2, which a kernel may do before pdl_wait().
  void prefetch(unsigned t, int value_column) const {
    if (own_write() < W) {
      prefetch_to_l2(k_idx.at(b, t, h, own_write()));
      prefetch_to_l2(k.at(b, t, h, own_write()));
      prefetch_to_l2(g.at(b, t, h, own_write()));
    }
    if (READS && own_read() < R) {
      prefetch_to_l2(q_idx.at(b, t, h, own_read()));
      prefetch_to_l2(q.at(b, t, h, own_read()));
    }
    if (threadIdx.x < SLAB && value_column < D) {
      prefetch_to_l2(v.at(b, t, h, value_column));
    }
    if (threadIdx.x == 0) {
      prefetch_to_l2(beta.at(b, t, h));
    }
  }

  // The other threads repeat an entry, so that no load waits for a branch.
  Fetched fetch(unsigned t, int value_column) const {
    const unsigned w = min(own_write(), W - 1);
    const unsigned r = min(own_read(), R - 1);
    const unsigned c = min(value_column, D - 1);
    return {k_idx(b, t, h, w),
            READS ? q_idx(b, t, h, r) : 0,
            k(b, t, h, w),
            READS ? q(b, t, h, r) : Query{},
            g(b, t, h, w),
            beta(b, t, h),
            v(b, t, h, c),
            {COMPACT ? sources.of_writes.at(b, t, h)[w] : 0},
            {COMPACT && READS ? sources.of_reads.at(b, t, h)[r] : 0}};
  }
};

struct Decoder {
  SharedStorage& shared;
  const Inputs& in;
  const Strided<float, 3>& draft_deltas;
  Bank* bank;  // at this thread's first column
  i64 pitch;
  int column;
  bool inside;  // whether that column exists
  int committed_end;

  // The rows of this thread's group. A read is stale if this launch may have written its slot.
  RowVector write_rows[OWN_WRITES];
  RowVector read_rows[const_max(OWN_READS, 1)];
  bool stale[const_max(OWN_READS, 1)];

  static int lane() { return threadIdx.x % LANES; }
  Bank* row(unsigned slot) const { return bank + slot * pitch; }
  const Entry& write(int i) const { return shared.writes[threadIdx.x / LANES * OWN_WRITES + i]; }
  const Entry& read(int i) const { return shared.reads[threadIdx.x / LANES * OWN_READS + i]; }

  // In a dense pool, a slot is its own place.
  Source write_source(int i) const {
    return COMPACT ? shared.write_sources[threadIdx.x / LANES * OWN_WRITES + i]
                   : Source{write(i).slot};
  }
  Source read_source(int i) const {
    return COMPACT ? shared.read_sources[threadIdx.x / LANES * OWN_READS + i]
                   : Source{read(i).slot};
  }

  void share_entries(const Fetched& token, bool bad_read) {
    const int w = in.own_write();
    const int r = in.own_read();
    Entry own_write = {-1};
    Entry own_read = {-1};
    if (w < in.W) {
      own_write = {int(token.write_slot), to_float(token.key), expf(to_float(token.gate))};
      own_write.maybe_written = shared.written.insert(own_write.slot);
    }
    if (r < in.R && !bad_read) {
      own_read = {int(token.read_slot), to_float(token.query)};
    }
    if (w < WRITES) {
      shared.writes[w] = own_write;
    }
    if (r < READS) {
      shared.reads[r] = own_read;
    }
    if (COMPACT && w < WRITES) {
      shared.write_sources[w] = w < in.W ? token.write_source : Source{Source::INITIAL};
    }
    if (COMPACT && r < READS) {
      shared.read_sources[r] = own_read.slot < 0 ? Source{Source::INITIAL} : token.read_source;
    }
  }

  // Fills the rows that are not in the heap. Converting any waits for the loads of all.
  void load_initial_rows() {
    const auto load = [&](Vec<Initial, VEC>& values, int slot, Source source) {
      const bool wanted = inside && slot >= 0 && !source.is_in_heap();
      values.load_streaming(in.sources.initial.at(in.h, slot) + column, wanted);
    };
    Vec<Initial, VEC> for_writes[OWN_WRITES];
    Vec<Initial, VEC> for_reads[const_max(OWN_READS, 1)];
    UNROLL
    for (int i = 0; i < OWN_WRITES; i++) {
      load(for_writes[i], write(i).slot, write_source(i));
    }
    UNROLL
    for (int i = 0; i < OWN_READS; i++) {
      load(for_reads[i], read(i).slot, read_source(i));
    }
    __syncwarp();  // keeps the compiler from sinking a load to its use
    UNROLL
    for (int i = 0; i < OWN_WRITES; i++) {
      if (!write_source(i).is_in_heap()) {
        write_rows[i] = for_writes[i].as<Bank>();
      }
    }
    UNROLL
    for (int i = 0; i < OWN_READS; i++) {
      if (!read_source(i).is_in_heap()) {
        read_rows[i] = for_reads[i].as<Bank>();
      }
    }
  }

  void load_rows(bool is_draft) {
    UNROLL
    for (int i = 0; i < OWN_WRITES; i++) {
      write_rows[i] = {};
      const Source source = write_source(i);
      write_rows[i].load_streaming(row(source.code), inside && source.is_in_heap());
    }
    UNROLL
    for (int i = 0; i < OWN_READS; i++) {
      const int slot = read(i).slot;
      stale[i] = slot >= 0 && shared.written.may_contain(slot);
      read_rows[i] = {};
      const Source source = read_source(i);
      read_rows[i].load_streaming(row(source.code),
                                  inside && source.is_in_heap() && (is_draft || !stale[i]));
    }
    if constexpr (COMPACT) {
      load_initial_rows();
    }
  }

  // Which of token t's writes goes to `slot`, or -1.
  int find_write(int t, int slot) const {
    int found = -1;
    UNROLL
    for (int j = 0; j < WRITES; j += LANES) {
      if (in.k_idx(in.b, t, in.h, min(j + lane(), in.W - 1)) == slot) {
        found = j + lane();
      }
    }
    UNROLL
    for (int step = 1; step < LANES; step *= 2) {
      found = max(found, shfl_xor(found, step));
    }
    return min(found, in.W - 1);
  }

  // Applies what the drafts before token `end` wrote to `slot`, rounding as the pool would.
  void replay_drafts(RowVector& values, int slot, bool needed, int end) const {
    if (!ballot(needed)) {
      return;
    }
    NO_UNROLL
    for (int t = committed_end; t < end; t++) {
      const int w = find_write(t, slot);
      if (w < 0 || !needed || !inside) {
        continue;
      }
      const float key = to_float(in.k(in.b, t, in.h, w));
      const float decay = expf(to_float(in.g(in.b, t, in.h, w)));
      const float* delta = draft_deltas.at(in.b, t, in.h) + column;
      if (__float_as_uint(delta[0]) == SKIPPED_DELTA) {
        continue;
      }
      float x[VEC];
      UNROLL
      for (int c = 0; c < VEC; c++) {
        x[c] = fmaf(key, delta[c], decay * values[c]);
      }
      values.set(x);
    }
  }

  // What the keys retrieve from their decayed rows.
  void retrieve(int t, bool is_draft) {
    float sum[VEC] = {};
    UNROLL
    for (int i = 0; i < OWN_WRITES; i++) {
      if (is_draft) {
        replay_drafts(write_rows[i], write(i).slot, write(i).maybe_written, t);
      }
      UNROLL
      for (int c = 0; c < VEC; c++) {
        sum[c] += write(i).weight * write(i).decay * write_rows[i][c];
      }
    }
    shared.sums.contribute(sum);
  }

  void write_and_reload() {
    UNROLL
    for (int i = 0; i < OWN_WRITES; i++) {
      float x[VEC];
      UNROLL
      for (int c = 0; c < VEC; c++) {
        x[c] = fmaf(write(i).weight, shared.delta[lane() * VEC + c],
                    write(i).decay * write_rows[i][c]);
      }
      const Source source = write_source(i);
      if (inside && (COMPACT ? source.has_place() : source.is_in_heap())) {
        RowVector::store(row(source.place()), x);
      }
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i < OWN_READS; i++) {
      const Source source = read_source(i);
      read_rows[i].load_streaming(row(source.code),
                                  inside && stale[i] && (!COMPACT || source.is_in_heap()));
    }
  }

  void read_out(int t, bool is_draft) {
    float sum[VEC] = {};
    UNROLL
    for (int i = 0; i < OWN_READS; i++) {
      if (is_draft) {
        replay_drafts(read_rows[i], read(i).slot, stale[i], t + 1);
      }
      UNROLL
      for (int c = 0; c < VEC; c++) {
        sum[c] += read(i).weight * read_rows[i][c];
      }
    }
    shared.sums.contribute(sum);
  }
};

// With RAGGED there are blocks for every token, and those of a request's first token do its work.
KERNEL(THREADS, BLOCKS_PER_SM)
memory_decode(Strided<Bank, 3> pool, Strided<const Row, 1> rows, const Sequence* sequences,
              Strided<const WriteSlot, 4> k_idx, Strided<const Key, 4> k, Strided<const Value, 4> v,
              Strided<const Beta, 3> beta, Strided<const Gate, 4> g,
              Strided<const ReadSlot, 4> q_idx, Strided<const Query, 4> q, Strided<Value, 3> y,
              int T, int H, int S, int D, int W, int R, i64 pool_rows, i64 pad_row,
              Strided<const Count, 1> commit, Strided<float, 3> draft_deltas, Sources sources) {
  __shared__ SharedStorage shared;
  shared.written.clear();
  const unsigned slabs = ceil_div(D, SLAB);
  const unsigned h = blockIdx.x / slabs % H;
  const unsigned job = blockIdx.x / slabs / H;  // a request, or with RAGGED a token
  const unsigned b = RAGGED ? job / T : job;
  const int begin = RAGGED ? job % T : 0;

  // A thread holds VEC columns of rows. Each of the first SLAB also owns one column of v and y.
  const int first_column = blockIdx.x % slabs * SLAB;
  const int column = first_column + Decoder::lane() * VEC;
  const int own_column = first_column + threadIdx.x;
  const bool owns_output = READS && threadIdx.x < SLAB && own_column < D;

  const Inputs in = {k_idx, k, v, beta, g, q_idx, q, sources, b, h, S, D, W, R};
  in.prefetch(begin, own_column);
  if (!RAGGED && threadIdx.x == 0) {
    prefetch_to_l2(rows.at(b));
  }
  pdl_wait_then_launch();
  Fetched next = in.fetch(begin, own_column);
#if RAGGED
  const Sequence sequence = sequences[job];
  const int bank = sequence.bank;
  const int end = bank < 0 ? begin + 1 : min(sequence.end, T);
  const int committed_end = sequence.committed_end;
  if (bank >= 0 && begin != sequence.begin) {
    return;
  }
#else
  const int end = ONE_TOKEN ? 1 : T;
  const int named_bank = bank_of_row(rows(b), pool_rows, pad_row);
  const i64 committed = DRAFTS ? commit(b) : end;
  const int bank = named_bank >= 0 && u64(committed) > end ? INVALID : named_bank;
  const int committed_end = committed;
#endif
  __syncthreads();  // the filter is clear
  Decoder decoder = {shared,          in,     draft_deltas, pool.at(max(bank, 0), h) + column,
                     pool.strides[2], column, column < D,   committed_end};

  // Drafts matter only for what they read.
  const int stop = READS || !DRAFTS ? end : bank < 0 ? begin : min(end, committed_end);
  NO_UNROLL
  for (int t = begin; t < stop; t++) {
    const bool is_draft = READS && DRAFTS && t >= committed_end && bank >= 0;
    const bool bad_write =
        !in_range(next.write_slot, S) || next.write_source.code == Source::REFUSED;
    const bool bad_read = !in_range(next.read_slot, S);
    const float rate = to_float(next.beta);
    const float value = to_float(next.value);
    decoder.share_entries(next, bad_read);
    if (!ONE_TOKEN && t + 1 < end) {
      next = in.fetch(t + 1, own_column);
    }
    if (__syncthreads_or(bad_write) || bank < 0) {
      if (owns_output) {
        y.at(b, t, h)[own_column] =
            from_float<Value>(output_without_bank(bank < 0 ? bank : INVALID));
      }
      if (owns_output && is_draft) {
        draft_deltas.at(b, t, h)[own_column] = __uint_as_float(SKIPPED_DELTA);
      }
      continue;
    }

    decoder.load_rows(is_draft);
    decoder.retrieve(t, is_draft);
    const bool any_bad_read = __syncthreads_or(bad_read);
    if (threadIdx.x < SLAB) {
      shared.delta[threadIdx.x] = rate * (value - shared.sums.total(threadIdx.x));
    }
    if (owns_output && is_draft) {
      draft_deltas.at(b, t, h)[own_column] = shared.delta[threadIdx.x];
    }
    __syncthreads();

    if (!is_draft) {
      decoder.write_and_reload();
    }
    decoder.read_out(t, is_draft);
    __syncthreads();
    if (owns_output) {
      y.at(b, t, h)[own_column] =
          from_float<Value>(any_bad_read ? not_a_number() : shared.sums.total(threadIdx.x));
    }
  }
}
