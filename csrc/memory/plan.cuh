// The records that the stages of the chunked form pass on. docs/memory-kernels.md has the maths.
//
// A stream is one head of one row of the batch: N chunks of C tokens. Each token has E entries,
// its writes and then its reads. A chunk's entries are sorted by (slot, token, writes first), and
// a run is the entries of one slot within one sequence. A task is about TASK sorted entries, cut
// between slots, so the warp that takes it is the only one to touch those slots' rows.
//
// Macros: WRITES, READS (entries of each kind for a token, padded to multiples of 32).
#pragma once
#include "memory/place.cuh"

constexpr int E = WRITES + READS, TASK = 128;
constexpr int NOWHERE = -0x7fffffff - 1;  // the row of an unused entry

struct Shape {
  int H, T, S, D, C, N;
  int entries() const { return C * E; }
  int groups() const { return C * E / 32; }
  int tasks() const { return C * E / TASK; }
};

// A Place counted from the chunk's start. `fill` is added to the output: 0, or NaN for bad input.
struct Token { int home, begin, end; float beta, fill; };

struct alignas(8) Weights { float weight, log_decay; };
struct alignas(8) Sorted { int entry, slot; };

// A run's log-decay so far, in two floats: differences stay exact after thousands of writes.
struct Log {
  float high, low;
  static Log of(double x) { return {float(x), float(x - float(x))}; }
  float decay() const { return fast_exp(high); }
  float decay_since(Log earlier) const { return fast_exp((high - earlier.high) + (low - earlier.low)); }
};

// A sorted write as later entries see it. `weight` is beta * k.
struct alignas(16) Write { int token; float weight; Log log; };
// For a sorted entry, the writes before it in its run.
struct alignas(16) Reach { int begin, end; Log log; };
// One step of row = decay * row + weight * u[token].
struct alignas(16) Update { short token, first; int slot; float weight, decay; };
// One term of a gather. A negative `row` is the complement of a version.
struct alignas(8) Term { int row; float weight; };

// For the backward: any sorted entry, with its own k or q; and the rest of its run.
struct alignas(16) Mark { short token; bool is_read, first; float weight; Log log; };
struct alignas(16) Span { int writes_begin, writes_end, end; float until_end; };

// When the initial bank must not change, updated rows go to a side table of versions.
// latest[chunk, slot] is the slot's version after that chunk, or -1 while it has none.
// This gives the version that `token` starts its chunk from.
inline int version_before(const int* latest, const Shape& shape, i64 chunk, const Token& token, int slot) {
  return latest && token.begin < 0 ? latest[(chunk - 1) * shape.S + slot] : -1;
}

// The sorted entries of one task.
struct Task {
  int begin, end;
  Task(const int* cuts, const Shape& shape, i64 chunk, int index) {
    cuts += chunk * (shape.tasks() + 1) + index;
    begin = cuts[0], end = cuts[1];
  }
};

// Matrix operands are 16 bits wide for 16-bit values, so each chunk of them is scaled by a power
// of two: stored * unit is the true value, and `peak` is stored below 2^BITS.
template <int BITS> float unit_for(float peak) {
  const int exponent = __float_as_uint(peak) >> 23;
  return __uint_as_float(min(max(exponent + 1 - BITS, 1), 253) << 23);
}

// Raises *peak to the largest x >= 0 of the block. Such floats order as their bits do. Atomics on
// one line of L2 take turns, so one for each warp would bound the lighter kernels.
// All threads call it. Two calls use the same shared memory, so they need a barrier between them.
inline void raise_peak(float* peak, float x) {
  __shared__ unsigned of_warps[WARPS];
  unsigned bits = __reduce_max_sync(ALL_LANES, __float_as_uint(x));
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = bits;
  __syncthreads();
  bits = __reduce_max_sync(ALL_LANES, of_warps[lane_index() % WARPS]);
  if (threadIdx.x == 0 && bits) atomicMax((unsigned*)peak, bits);
}
