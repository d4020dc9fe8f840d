// Finds each token's Sequence. A thread takes one token, and searches the offsets.
// Bound by the latency of that search.
//
// Macros: Row, Offset, Count (index types).
#include "memory/sequence.cuh"

constexpr int THREADS = 256;

// Offsets out of order leave no token with a trustworthy owner, so every block checks them all.
inline bool has_bad_offsets(const Strided<const Offset, 1>& offsets, int count, int T) {
  bool bad = false;
  if (offsets.data) {
    for (int i = threadIdx.x; i <= count; i += THREADS) {
      bad |= offsets(i) > T || (i ? offsets(i) < offsets(i - 1) : offsets(i) != 0);
    }
  }
  return __syncthreads_or(bad);
}

// The last of `count` sequences that starts at or before token t.
inline int search(const Strided<const Offset, 1>& offsets, int count, int t) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (offsets(middle) <= t) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// `rows`, `offsets` and `commit` may each be absent. With `drop_drafts`, uncommitted tokens become
// padding.
KERNEL(THREADS)
find_sequences(Sequence* sequences, Strided<const Row, 1> rows, Strided<const Offset, 1> offsets,
               Strided<const Count, 1> commit, int count, int T, i64 tokens, i64 pool_rows,
               i64 pad_row, int drop_drafts) {
  const bool bad_offsets = has_bad_offsets(offsets, count, T);
  const i64 token = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (token >= tokens) {
    return;
  }
  const int t = token % T;

  int index = token / T;
  Sequence sequence = {index, 0, ENDLESS, ENDLESS};
  if (offsets.data) {
    if (bad_offsets || t >= offsets(count)) {
      sequences[token] = {bad_offsets ? INVALID : PADDING, t, t + 1};
      return;
    }
    index = search(offsets, count, t);
    sequence = {0, int(offsets(index)), int(offsets(index + 1)), ENDLESS};
  }
  if (rows.data) {
    sequence.bank = bank_of_row(rows(index), pool_rows, pad_row);
  }
  if (commit.data && sequence.bank >= 0) {
    const i64 committed = commit(index);
    if (committed < 0 || committed > min(sequence.end, T) - sequence.begin) {
      sequence.bank = INVALID;
    } else {
      sequence.committed_end = sequence.begin + committed;
      if (drop_drafts) {
        sequence.end = sequence.committed_end;
      }
      if (t >= sequence.end) {
        sequence.bank = PADDING;
      }
    }
  }
  sequences[token] = sequence;
}
