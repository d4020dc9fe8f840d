// What the forward and the backward sweeps share: which sequences a block takes, and their chunks.
#pragma once
#include "common/ptx_tma.cuh"
#include "memory/short_chunks/state.cuh"

// A worker takes some sequences, one after another. It has a block for each head and slab.
struct Workers {
  const Sequence* sequences;
  Strided<const Offset, 1> offsets;  // if given, worker i takes request i of a ragged batch
  i64 tokens_each;                   // otherwise, the sequences that start in its share of B * T
};

struct Block {
  int worker, h, slab, slabs;

  explicit Block(const Shape& shape) : slabs(ceil_div(shape.D, Slab::COLUMNS)) {
    slab = blockIdx.x % slabs;
    h = blockIdx.x / slabs % shape.H;
    worker = blockIdx.x / slabs / shape.H;
  }

  // Calls visit(tokens, bank) for each of its sequences.
  template <class Visit>
  void for_each_sequence(const Shape& shape, const Workers& workers, Visit visit) const {
    i64 token = worker * workers.tokens_each;
    i64 end = token + workers.tokens_each;
    if (workers.offsets.data) {
      token = max(i64(workers.offsets(worker)) - shape.first_token, i64(0));
      end = i64(workers.offsets(worker + 1)) - shape.first_token;
    }
    while (token < min(end, i64(shape.B) * shape.T)) {
      const int b = token / shape.T;
      const int t = token % shape.T;
      const Sequence sequence = sequence_at(workers.sequences, shape, b, t);
      if (sequence.bank < 0) {
        return;  // a worker's padding comes after its sequences
      }
      if (sequence.begin == t) {
        visit(Span{h, b, t, sequence.end}, sequence.bank);
      }
      token += sequence.end - t;
    }
  }
};

// The whole block calls this, and so does that of the other slab of its pair.
inline void keep_in_step() {
  if constexpr (Slab::PAIRED) {
    cluster_sync();
  }
}

// A chunk, as one thread sees it.
struct Chunk {
  Span span;
  Tables tables;
  Token token;   // the thread's own, or zeros past the last. Every thread has the chunk's counts.
  bool is_live;  // whether the thread has a token

  Chunk(const Span& span, const Shape& shape, const Tables& all)
      : span(span), tables(all.from_token(span.first_in_tables(shape))) {
    keep_in_step();
    is_live = own_token() < span.length();
    token = tables.tokens[is_live ? own_token() : 0];
  }

  float beta() const { return is_live ? token.beta : 0.f; }

  // The thread's own piece of a tensor [B, T, H, D].
  template <class T>
  T* piece_of(const Strided<T, 3>& x, const Columns& columns) const {
    return x.at(span.b, span.begin + own_token(), span.h) + columns.first + own_piece() * VEC;
  }

  bool has_piece(const Columns& columns) const { return is_live && columns.has(own_piece()); }
};

// Starts the first of a chunk's runs on their way into L2. Its other tables would be evicted again
// before their use.
inline void prefetch_first_runs(const Span& chunk, const Shape& shape, const Tables& all) {
  if (threadIdx.x == 0 && chunk.length()) {
    const int count = min(chunk.length() * STEPS_PER_TOKEN, 2 * TEAMS);
    prefetch_range_to_l2(all.from_token(chunk.first_in_tables(shape)).runs, count * sizeof(Run));
  }
}
