// The tables that prepare.cu makes for the sweeps over short chunks. docs/memory-kernels.md has the
// maths, and memory/planners/short_chunks/prepare.py allocates them.
//
// A row of the batch is cut at every multiple of C tokens, and wherever a sequence starts. Each
// piece is a chunk, so no chunk holds two sequences. A token's entries are its writes and then its
// reads. A run is the entries of a chunk that name one slot, in the order in which they happen.
#pragma once
#include "common/sequence.cuh"

struct Chunking {
  static constexpr int C = CHUNK_TOKENS;          // the most tokens of a chunk: 16, 32 or 64
  static constexpr int WRITES = PADDED_WRITES;    // of a token, rounded up to a multiple of 32
  static constexpr int READS = PADDED_READS;      // the same, and 0 for memory_write
  static constexpr bool BACKWARD = FOR_BACKWARD;  // whether the tables are the backward's
};

constexpr int C = Chunking::C;
constexpr int WRITES = Chunking::WRITES;
constexpr int READS = Chunking::READS;
constexpr int ENTRIES = WRITES + READS;

// The forward gathers a row for every entry, and its runs hold only the writes. The backward
// gathers a row for every write, and its runs hold all the entries.
constexpr int READ_TERMS = Chunking::BACKWARD ? 0 : READS;
constexpr int TERMS_PER_TOKEN = READ_TERMS + WRITES;
constexpr int STEPS_PER_TOKEN = Chunking::BACKWARD ? ENTRIES : WRITES;

// An entry's number in its chunk is token * ENTRIES + its place in the token.
constexpr int ENTRY_BITS = 13;
constexpr unsigned ENTRY_MASK = (1u << ENTRY_BITS) - 1;
static_assert(C * ENTRIES <= 1 << ENTRY_BITS);

constexpr int NO_SLOT = -1;

// For a compact pool, the tables name places in its heap instead of slots. This maps a slot of the
// initial bank to the number that names it there, and back.
constexpr int flip_initial(int slot) { return -2 - slot; }

struct alignas(16) Token {
  float beta;
  float fill;  // added to its reading: 0, or NaN if it has a bad slot
  int runs;    // of its whole chunk
};

// One term of a weighted sum of rows.
struct alignas(8) Term {
  int slot;
  float weight;
};

// One entry of a run. Its number lies in the low bits of its k or q, which keeps 11 significant
// bits: all that a 16-bit float has.
struct alignas(8) Step {
  unsigned weight_and_entry;
  float decay;  // exp(g) for a write, and 1 for a read

  float weight() const { return __uint_as_float(weight_and_entry & ~ENTRY_MASK); }
  int entry() const { return weight_and_entry & ENTRY_MASK; }
  int token() const { return (weight_and_entry & ENTRY_MASK) / ENTRIES; }
  int place() const { return (weight_and_entry & ENTRY_MASK) % ENTRIES; }
  bool is_write() const { return STEPS_PER_TOKEN == WRITES || place() < WRITES; }
};

// Where a run's steps lie.
struct Extent {
  int begin_and_length = 0;

  static Extent of(int begin, int length) { return {begin << 16 | length}; }
  int begin() const { return begin_and_length >> 16; }
  int length() const { return begin_and_length & 0xffff; }
  int end() const { return begin() + length(); }
};

struct alignas(8) Run {
  int slot;
  Extent steps;
};

struct Shape {
  int B, T, H, S, D;
  int row_length;   // of the table of sequences
  int first_token;  // where these T tokens begin in their rows, since a long prefill takes windows
};

// Each table is [H, B, T, n]. A chunk's share starts at its first token.
struct Tables {
  Token* tokens;  // n = 1
  Term* terms;  // n = TERMS_PER_TOKEN, the reads first, so that the written rows stay in the caches
  Step* steps;  // n = STEPS_PER_TOKEN, run after run
  Run* runs;    // n = STEPS_PER_TOKEN, long runs first
  float* pairs;  // n = C: a square with B on and below the diagonal, and N transposed above it

  Tables from_token(i64 token) const {
    return {tokens + token, terms + token * TERMS_PER_TOKEN, steps + token * STEPS_PER_TOKEN,
            runs + token * STEPS_PER_TOKEN, pairs + token * C};
  }
};

// The tokens from `begin` to `end` of one head and one row of the batch.
struct Span {
  int h, b, begin, end;

  int length() const { return end - begin; }
  i64 first_in_tables(const Shape& shape) const { return (i64(h) * shape.B + b) * shape.T + begin; }

  // The chunks of a sequence. Past either end of it they are empty.
  Span chunk_from(int t) const { return {h, b, t, max(t, min(end, (t / C + 1) * C))}; }
  Span chunk_until(int t) const { return {h, b, min(t, max(begin, (t - 1) / C * C)), t}; }
};

// The sequence of token t of row b, cut to the window. Only one with a bank has a begin and an end.
inline Sequence sequence_at(const Sequence* sequences, const Shape& shape, int b, int t) {
  Sequence sequence = sequences[i64(b) * shape.row_length + t];
  sequence.begin = max(sequence.begin - shape.first_token, 0);
  sequence.end = min(sequence.end - shape.first_token, shape.T);
  return sequence;
}
