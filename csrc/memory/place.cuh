// Which bank a token uses, and where its sequence (a document or a request) lies.
#pragma once
#include <ptx_async.cuh>

#include "common.cuh"

constexpr int PADDING = -1, INVALID = -2;  // homes that are no bank
constexpr int ENDLESS = 0x7fffffff;        // the end of a sequence that fills its row of the batch

struct alignas(16) Place { int home, begin, end, committed; };  // tokens from `committed` on are drafts

inline int home_of(i64 row, i64 pool_rows, i64 pad_row) {
  return row < 0 || row == pad_row ? PADDING : row < pool_rows ? int(row) : INVALID;
}

// The output of a token that has no bank.
inline float filler(int home) { return home == INVALID ? not_a_number() : 0.f; }

// For a kernel launched with `early`. In this order, it starts at most one kernel ahead.
inline void follow_previous_kernel() { wait_for_previous_kernel(), let_next_kernel_start(); }
