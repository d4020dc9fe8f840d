// The records that the stages of the chunked delta rule pass on. docs/memory-kernels.md has the
// maths, and memory/chunk/records.py the shape of each table.
//
// A stream is one head of one row of the batch: N chunks of C tokens. Each token has ENTRIES
// entries, its writes and then its reads. A chunk's entries are sorted by (slot, token, writes
// first), and a run is the entries of one slot within one sequence. A task is about TASK_ENTRIES
// sorted entries, cut between slots, so the warp that takes it is the only one to touch their rows.
//
// Macros: WRITES, READS (entries of each kind for a token, padded to multiples of 32:
// memory_write has no reads); TASK_ENTRIES.
#pragma once
#include "memory/sequence.cuh"

constexpr int ENTRIES = WRITES + READS;

struct ChunkShape {
  int H, T, S, D, C, N;

  int entries() const { return C * ENTRIES; }
  int groups() const { return C * ENTRIES / 32; }
  int tasks() const { return C * ENTRIES / TASK_ENTRIES; }
};

// A token's Sequence, counted from the start of its chunk.
struct TokenInfo {
  int bank;
  int begin;
  int end;
  float beta;
  float fill;  // added to its output: 0, or NaN for bad input

  int first_in_chunk() const { return max(begin, 0); }
};

// An entry's k or q, and its g.
struct alignas(8) EntryWeight {
  float weight, log_decay;
};

// `entry` is token * ENTRIES + the entry's place in its token.
struct alignas(8) SortedEntry {
  int entry, slot;
};

// A run's sum of g so far, in two floats, so that differences stay exact after thousands of writes.
struct LogDecay {
  float high, low;

  static LogDecay of(double x) { return {float(x), float(x - float(x))}; }
  float decay() const { return fast_exp(high); }
  float decay_since(LogDecay earlier) const {
    return fast_exp((high - earlier.high) + (low - earlier.low));
  }
};

inline LogDecay shfl(LogDecay x, int lane) { return {shfl(x.high, lane), shfl(x.low, lane)}; }

// A sorted write as later entries see it.
struct alignas(16) Write {
  int token;
  float weight;  // beta * k
  LogDecay log_decay;
};

// For a sorted entry: the Writes before it in its run, and its own decay.
struct alignas(16) EarlierWrites {
  int begin, end;
  LogDecay log_decay;
};

// One step of row = decay * row + weight * u[token].
struct alignas(16) Update {
  short token;
  short starts_run;
  int slot;
  float weight, decay;
};

// One term of a weighted sum of rows. A negative `row` is the complement of a version.
constexpr int NO_ROW = -0x7fffffff - 1;
struct alignas(8) GatherTerm {
  int row;
  float weight;
};

// For the backward: any sorted entry, with its own k or q.
struct alignas(16) BackwardEntry {
  short token;
  bool is_read;
  bool starts_run;
  float weight;
  LogDecay log_decay;
};

// For the backward: the rest of a sorted entry's run.
struct alignas(16) RunExtent {
  int writes_begin, writes_end;  // the Writes before the entry
  int end;                       // of the run, among the sorted entries
  float decay_to_end;
};

// When the initial bank must not change, updated rows go to a side table of versions.
// latest_versions[chunk, slot] is the slot's version after that chunk, or -1 while it has none.
// This gives the version that `token` starts its chunk from.
inline int version_before(const int* latest_versions, const ChunkShape& shape, i64 chunk,
                          const TokenInfo& token, int slot) {
  return latest_versions && token.begin < 0 ? latest_versions[(chunk - 1) * shape.S + slot] : -1;
}

// The sorted entries of one task.
struct Task {
  int begin, end;

  Task(const int* task_starts, const ChunkShape& shape, i64 chunk, int index) {
    const int* starts = task_starts + chunk * (shape.tasks() + 1) + index;
    begin = starts[0];
    end = starts[1];
  }
};
