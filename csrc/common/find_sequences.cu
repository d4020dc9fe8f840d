// Finds each token's Sequence. A thread takes one token, and searches the offsets.
// Bound by the latency of that search.
#include "common/base.cuh"

struct Config {
  using Row = PLANNED;     // of `rows`
  using Offset = PLANNED;  // of `offsets`
  using Count = PLANNED;   // of `commit`
};

#include "common/requests.cuh"

constexpr int THREADS = 256;

// The last sequence that starts at or before token t.
inline int search(const Requests& requests, int t) {
  int low = 0;
  for (int high = requests.count; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (requests.offsets(middle) <= t) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// With `drop_drafts`, uncommitted tokens become padding.
KERNEL(THREADS)
find_sequences(Sequence* sequences, Requests requests, i64 tokens, int drop_drafts) {
  const bool bad_offsets = requests.has_bad_offsets();
  const i64 token = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (token >= tokens) {
    return;
  }
  const int t = token % requests.T;

  int index = token / requests.T;
  if (requests.offsets.data) {
    if (bad_offsets || t >= requests.offsets(requests.count)) {
      sequences[token] = {bad_offsets ? INVALID : PADDING, t, t + 1};
      return;
    }
    index = search(requests, t);
  }
  Sequence sequence = requests.sequence(index);
  if (drop_drafts && sequence.bank >= 0) {
    sequence.end = min(sequence.end, sequence.committed_end);
    if (t >= sequence.end) {
      sequence.bank = PADDING;
    }
  }
  sequences[token] = sequence;
}
