// The sequence (a document or a request) that a token belongs to, and the bank that it uses.
#pragma once
#include "common/tensor.cuh"
#include "common/warp.cuh"

// These stand where a token has no bank.
constexpr int PADDING = -1;
constexpr int INVALID = -2;

// The end of a sequence that fills its row of the batch.
constexpr int ENDLESS = 0x7fffffff;

struct alignas(16) Sequence {
  int bank;  // its row of the pool, or of the batch
  int begin;
  int end;
  int committed_end;  // tokens from here on are drafts
};

inline int bank_of_row(i64 row, i64 pool_rows, i64 pad_row) {
  if (row < 0 || row == pad_row) {
    return PADDING;
  }
  return row < pool_rows ? int(row) : INVALID;
}

// The output of a token that has no bank.
inline float output_without_bank(int bank) { return bank == INVALID ? not_a_number() : 0.f; }

// For a chain of kernels under PDL. In this order, each starts at most one kernel ahead.
inline void pdl_wait_then_launch() {
  pdl_wait();
  pdl_launch_dependents();
}
