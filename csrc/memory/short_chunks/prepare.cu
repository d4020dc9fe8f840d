// Makes the tables of chunk.cuh: all that depends on neither the bank nor the values.
// A block owns one chunk of one head, and keeps it in registers and shared memory from its inputs
// to its tables. Bound by the latency of shared memory between its barriers.
//
// Macros: those that Chunking reads; PREPARE_THREADS; WriteSlot, Key, Beta, Gate, ReadSlot, Query,
// Offset (types); COMPACT (whether the pool is).
#include "memory/short_chunks/pairs.cuh"

// The words of the SlotSet follow it.
struct SharedStorage {
  SortStorage sort;
  PairMatrix pairs;
  TokenScalars tokens[C];
  float write_terms[C][WRITES];  // the weights of the writes' Terms, by entry
};
EXPORT_SHARED_SIZE(SharedStorage);

// The first blocks take the chunks that start at multiples of C. Each of the others takes the chunk
// with which one sequence of a ragged batch starts. The result is empty if there is no such chunk.
inline Span find_chunk(const Shape& shape, const Sequence* sequences,
                       const Strided<const Offset, 1>& offsets) {
  const int h = blockIdx.x % shape.H;
  const int index = blockIdx.x / shape.H;
  const int per_row = ceil_div(shape.T, C);
  int b = index / per_row;
  i64 begin = index % per_row * C;
  if (b >= shape.B) {
    const int number = index - shape.B * per_row;
    b = 0;
    begin = i64(offsets(number)) - shape.first_token;
    if (!in_range(begin, shape.T) || begin % C == 0 || offsets(number + 1) == offsets(number)) {
      return {};
    }
  }
  const Sequence sequence = sequence_at(sequences, shape, b, begin);
  return sequence.bank < 0 ? Span{} : Span{h, b, sequence.begin, sequence.end}.chunk_from(begin);
}

// What the writes after `position` in its run multiply the row by.
inline float decay_until_end(const Step* steps, int position, int end) {
  float decay = 1.f;
  NO_UNROLL
  for (int i = position + 1; i < end; i++) {
    decay *= steps[i].decay;
  }
  return decay;
}

// Finds every step's pairs and each write's term, and stores the steps with their true weights.
// The forward gathers from the rows at the chunk's start, and the backward from those at its end.
inline void follow_steps(SharedStorage& shared, const SortedRuns& sorted, Step* out) {
  const Step* steps = shared.sort.steps;
  UNROLL
  for (int i = 0; i < STEPS_PER_THREAD; i++) {
    const int position = i * THREADS + threadIdx.x;
    if (position < sorted.steps) {
      const Step step = steps[position];
      const Extent run = sorted.of_step[i];
      const float scale = shared.tokens[step.token()].scale(step.is_write());
      float term = shared.pairs.add_pairs(step, step.is_write(), steps, run.begin(), position);
      if (step.is_write()) {
        if constexpr (Chunking::BACKWARD) {
          term = step.weight() * decay_until_end(steps, position, run.end());
        }
        shared.write_terms[step.token()][step.place()] = term * scale;
      }
      const unsigned weight = __float_as_uint(step.weight() * scale) & ~ENTRY_MASK;
      out[position] = {weight | step.entry(), step.decay};
    }
  }
}

// The forward's reads are not steps, so each looks through its slot's run for itself.
inline void follow_reads(SharedStorage& shared, const SortedRuns& sorted, OwnEntries& own,
                         int length, Term* terms) {
  UNROLL
  for (int i = 0; i < OwnEntries::COUNT; i++) {
    if (!own.is_write(i) && own.token(i) < length) {
      const Step read = {__float_as_uint(own[i].weight) | own.number(i), 1.f};
      const Extent run = sorted.of_entry[i];
      const float term =
          shared.pairs.add_pairs(read, false, shared.sort.steps, run.begin(), run.end());
      const float scale = shared.tokens[own.token(i)].read_scale;
      terms[own.token(i) * TERMS_PER_TOKEN + own.place(i) - WRITES] = {own[i].slot, term * scale};
    }
  }
}

inline void store_write_terms(const SharedStorage& shared, OwnEntries& own, int length,
                              Term* terms) {
  UNROLL
  for (int i = 0; i < OwnEntries::COUNT; i++) {
    if (own.is_write(i) && own.token(i) < length) {
      const float weight = own.is_step(i) ? shared.write_terms[own.token(i)][own.place(i)] : 0.f;
      terms[own.token(i) * TERMS_PER_TOKEN + READ_TERMS + own.place(i)] = {own[i].slot, weight};
    }
  }
}

// `offsets` is absent unless the batch is ragged, and `places [P, H, S]` unless the pool is
// compact.
KERNEL(THREADS, STEPS_PER_THREAD <= 8 ? 1024 / THREADS : 1)
prepare_chunks(Shape shape, const Sequence* sequences, Strided<const Offset, 1> offsets, Inputs x,
               Tables all_tables, Strided<const int, 2> places) {
  SharedStorage& shared = *(SharedStorage*)dynamic_shared;
  const Span chunk = find_chunk(shape, sequences, offsets);
  const int length = chunk.length();
  if (length == 0) {
    return;
  }
  const Tables tables = all_tables.from_token(chunk.first_in_tables(shape));

  OwnEntries own;
  RunSorter sorter(shared.sort, {(SlotSet::Word*)(&shared + 1), ceil_div(shape.S, 32)}, own);
  sorter.clear();
  shared.pairs.clear();
  own.load(shared.tokens, x, chunk, shape.S);
  __syncthreads();
  const int* map =
      COMPACT ? places.at(sequence_at(sequences, shape, chunk.b, chunk.begin).bank, chunk.h)
              : nullptr;
  const auto name = [&](int slot) {
    if (!COMPACT) {
      return slot;
    }
    const int place = map[max(slot, 0)];
    return slot == NO_SLOT ? NO_SLOT : place < 0 ? flip_initial(slot) : place;
  };
  const SortedRuns sorted = sorter.sort(tables.runs, name);
  UNROLL
  for (int i = 0; i < OwnEntries::COUNT; i++) {
    own[i].slot = name(own[i].slot);
  }

  follow_steps(shared, sorted, tables.steps);
  if constexpr (!Chunking::BACKWARD) {
    follow_reads(shared, sorted, own, length, tables.terms);
  }
  __syncthreads();
  store_write_terms(shared, own, length, tables.terms);
  shared.pairs.restore_scales(shared.tokens);
  __syncthreads();
  shared.pairs.solve(shared.tokens);
  __syncthreads();

  for (int i = threadIdx.x; i < length * C; i += THREADS) {
    tables.pairs[i] = shared.pairs.values[i / C][i % C];
  }
  if (threadIdx.x < length) {
    const TokenScalars token = shared.tokens[threadIdx.x];
    tables.tokens[threadIdx.x] = {token.beta, token.fill, sorted.runs};
  }
}
