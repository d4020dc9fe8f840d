// Stretches of tokens: a sequence (a document or a request), and a chunk of one.
#pragma once
#include "common/sequence.cuh"

constexpr int NO_TARGET = -1;

// `source` is the state that it starts from, or else PADDING or INVALID. The tokens of those two
// are never read: they count as zeros, and an invalid one's state as NaN.
struct Span {
  int batch;
  int begin;
  int end;
  int committed_end;  // tokens from here on are drafts
  int source;
  int target;       // where its last state goes, or NO_TARGET
  int first_chunk;  // its place among the chunks, once it is listed
};

struct Chunk {
  int batch;
  int begin;
  int length;
  int source;  // its sequence's
  int is_first;
  int is_last;
  int prepared_heads;  // counted only while a sweep runs beside the kernel that prepares them

  // How many of its tokens may be read.
  int live() const { return source >= 0 ? length : 0; }
};

// The chunk that starts `offset` tokens into a sequence.
inline Chunk chunk_of(const Span& span, int offset, int size) {
  const int begin = span.begin + offset, left = span.end - begin;
  return {span.batch, begin, min(left, size), span.source, offset == 0, left <= size};
}

// As `Lists` in delta/planners/spans.py.
struct Lists {
  Span* sequences;
  Chunk* chunks;
  int* counts;

  int& sequence_count() const { return counts[0]; }
  int& chunk_count() const { return counts[1]; }
};
