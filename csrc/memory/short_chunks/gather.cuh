// Goes over a chunk's entries by token: sums the rows that each token's terms name.
//
// Most rows are named by several tokens of a chunk, and L1 then serves all but the first.
#pragma once
#include "memory/short_chunks/sweep.cuh"

// A thread's own piece of its token's two sums.
struct Gathered {
  Piece by_writes;
  Piece by_reads;  // zeros in the backward
};

// A token's eight threads take its terms in batches. Each reads two of them and finds their rows,
// and then all load their pieces of all those rows.
constexpr int GATHER_BATCH = 2 * PIECES;

template <class T>
struct OwnTerms {
  const T* rows[2];
  float weights[2];

  template <class State>
  static OwnTerms of(const State& state, const Vec<float, 4>& terms) {
    return {{state.rounded_row(terms.words[0]), state.rounded_row(terms.words[2])},
            {terms[1], terms[3]}};
  }
};

// Threads without a token or a piece repeat another's loads, so that no load has a condition.
template <class State>
Gathered gather(const State& state, const Chunk& chunk) {
  using T = typename State::Rounded;
  if (!ballot(chunk.is_live)) {
    return {};
  }
  const Term* terms = chunk.tables.terms + (chunk.is_live ? own_token() : 0) * TERMS_PER_TOKEN;
  const unsigned column = state.columns.has(own_piece()) ? own_piece() * VEC : 0;
  const auto read_terms = [&](int first) {
    const int in_table = min(first, TERMS_PER_TOKEN - GATHER_BATCH);
    Vec<float, 4> two;
    two.load_streaming((const float*)(terms + in_table + 2 * own_piece()));
    return two;
  };

  // A batch is loaded at the end of one pass and added in the next. Within a pass, the compiler
  // would delay most of the loads until the first rows have been added.
  Vec<T, VEC> rows[GATHER_BATCH];
  const auto load_rows = [&](const OwnTerms<T>& own) {
    UNROLL
    for (int i = 0; i < GATHER_BATCH; i++) {
      rows[i].load(from_lane<PIECES>(own.rows[i % 2], i / 2) + column);
    }
  };
  Gathered gathered;
  Piece sum;
  Vec<float, 4> next = read_terms(GATHER_BATCH);
  OwnTerms<T> own = OwnTerms<T>::of(state, read_terms(0));
  load_rows(own);
  NO_UNROLL
  for (int end = GATHER_BATCH; end <= TERMS_PER_TOKEN; end += GATHER_BATCH) {
    const OwnTerms<T> own_next = OwnTerms<T>::of(state, next);
    UNROLL
    for (int i = 0; i < GATHER_BATCH; i++) {
      sum.add(from_lane<PIECES>(own.weights[i % 2], i / 2), Piece::of(rows[i]));
    }
    if (end == READ_TERMS) {
      gathered.by_reads = sum;
      sum = {};
    }
    if (end < TERMS_PER_TOKEN) {
      own = own_next;
      next = read_terms(end + GATHER_BATCH);
      load_rows(own);
    }
  }
  gathered.by_writes = sum;
  return chunk.has_piece(state.columns) ? gathered : Gathered{};
}
