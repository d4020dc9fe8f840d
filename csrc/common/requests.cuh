// The arguments that divide a call's tokens into sequences, and what makes their values valid.
// It takes the types Row, Offset and Count from the kernel's Config.
#pragma once
#include "common/sequence.cuh"

// As `RequestArguments` in common/sequences.py. Each of the three tensors may be absent.
struct Requests {
  Strided<const Config::Row, 1> rows;
  Strided<const Config::Offset, 1> offsets;
  Strided<const Config::Count, 1> commit;
  int count;
  int T;
  i64 pool_rows;
  i64 pad_row;

  // Offsets out of order leave no token with a trustworthy owner. The whole block calls this.
  bool has_bad_offsets() const {
    bool bad = false;
    if (offsets.data) {
      for (int i = threadIdx.x; i <= count; i += blockDim.x) {
        bad |= offsets(i) > T || (i ? offsets(i) < offsets(i - 1) : offsets(i) != 0);
      }
    }
    return __syncthreads_or(bad);
  }

  // Without `rows`, packed documents all have bank 0, and each row of a batch has its own.
  Sequence sequence(int index) const {
    Sequence found = {index, 0, ENDLESS, ENDLESS};
    if (offsets.data) {
      found = {0, int(offsets(index)), int(offsets(index + 1)), ENDLESS};
    }
    if (rows.data) {
      found.bank = bank_of_row(rows(index), pool_rows, pad_row);
    }
    if (commit.data && found.bank >= 0) {
      const i64 committed = commit(index);
      if (committed < 0 || committed > min(found.end, T) - found.begin) {
        found.bank = INVALID;
      } else {
        found.committed_end = found.begin + committed;
      }
    }
    return found;
  }
};
