// The records that the stages over long chunks pass on. docs/memory-kernels.md has the
// maths, and memory/planners/long_chunks/records.py the shape of each table.
//
// A stream is one head of one row of the batch: N chunks of C tokens. Each token has ENTRIES
// entries, its writes and then its reads. A chunk's entries are sorted by (slot, token, writes
// first), and a run is the entries of one slot within one sequence. A task is about TASK_ENTRIES
// sorted entries, cut between slots, so the warp that takes it is the only one to touch their rows.
//
// Macros: WRITES, READS (entries of each kind for a token, padded to multiples of 32:
// memory_write has no reads); TASK_ENTRIES.
#pragma once
#include "common/sequence.cuh"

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

// A run's sum of g so far, to base 2. It is split into a whole number and the rest, so that
// differences stay exact after thousands of writes.
struct LogDecay {
  static constexpr float MAX = 1 << 19;  // in magnitude: a chunk of the least g stays within it
  float whole, fraction;

  static LogDecay of(double sum_of_g) {
    const double x = sum_of_g * LOG2_E;
    const float whole = rintf(fminf(x, MAX));
    return {whole, float(x - whole)};
  }
  float decay() const { return fast_exp2(whole + fraction); }
  float decay_since(LogDecay earlier) const {
    return fast_exp2((whole - earlier.whole) + (fraction - earlier.fraction));
  }
};

// Writes that have decayed below this are lost in the rounding of a T, even a chunk's worth.
template <class T>
constexpr float NEGLIGIBLE_DECAY = sizeof(T) == 2 ? 0x1p-32f : 0x1p-48f;

inline LogDecay shfl(LogDecay x, int lane) { return {shfl(x.whole, lane), shfl(x.fraction, lane)}; }

// A sorted write as later entries see it. Each pair reads one, so it is packed into 8 bytes: the
// whole part of its log-decay lies above its token, and the rest is divided out of its weight.
struct alignas(8) Write {
  static constexpr int TOKEN_BITS = 11;
  int whole_and_token;
  float weight;

  static Write of(int token, float beta_k, LogDecay log_decay) {
    const int whole = log_decay.whole;
    return {whole * (1 << TOKEN_BITS) + token, beta_k * fast_exp2(-log_decay.fraction)};
  }
  int token() const { return whole_and_token & ((1 << TOKEN_BITS) - 1); }

  // Times `weight`, this gives beta * k as it has decayed by a later entry.
  float decay_until(LogDecay later) const {
    return fast_exp2((later.whole - (whole_and_token >> TOKEN_BITS)) + later.fraction);
  }
};

// For a sorted entry: the Writes before it in its run, and its own decay.
struct alignas(16) EarlierWrites {
  int begin, end;
  LogDecay log_decay;
};

// One step of row = decay * row + weight * u[token]. A hot run (hot_runs.cuh) is a single step,
// which takes row `kind` of the hot sums in place of u[token].
constexpr short CONTINUES_RUN = -2;
constexpr short STARTS_RUN = -1;
struct alignas(16) Update {
  short token;
  short kind;
  int slot;
  float weight, decay;

  bool starts_run() const { return kind != CONTINUES_RUN; }
  bool is_hot() const { return kind >= 0; }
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
  int writes_begin, writes_end;   // the Writes before the entry
  int end : 31;                   // of the run, among the sorted entries
  unsigned pairs_are_summed : 1;  // by long_run_gradients.cu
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

// Starts one task's share of a table on its way into L2, which a kernel may do before pdl_wait().
// The task's records lie near there, and would otherwise be a chain of loads from GPU memory.
template <class Record>
void prefetch_share(const Record* table, int share, int task) {
  const int sector = lane_id() * (32 / sizeof(Record));
  if (sector < share) {
    prefetch_to_l2(table + task * share + sector);
  }
}
