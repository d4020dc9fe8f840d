// How threads divide a convolution: each takes a few channels through a run of neighbouring tokens.
// It takes VECTOR from the kernel's Config.
#pragma once
#include "common/sequence.cuh"
#include "delta/conv/filter.cuh"

constexpr int VECTOR = Config::VECTOR;
constexpr int LOADS = 8;  // tokens that a thread has in flight
using Channels = Vec<Element, VECTOR>;

struct Run {
  i64 index;  // among those of all rows
  int batch;
  int begin;
  int end;
  int channel;  // the thread's first
};

// As `Runs` in delta/planners/conv.py. Without `sequences`, each row is one sequence.
struct Runs {
  const Sequence* sequences;
  i64 threads;
  int vectors;
  int per_row;
  int length;
  int T;

  static i64 thread() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

  Run own() const {
    const i64 index = thread() / vectors;
    const int begin = index % per_row * length;
    return {index, int(index / per_row), begin, min(begin + length, T),
            int(thread() % vectors) * VECTOR};
  }

  // A token's position in its sequence, or else PADDING or INVALID.
  int position(int batch, int t) const {
    if (!in_range(t, T)) {
      return PADDING;
    }
    if (!sequences) {
      return t;
    }
    const Sequence& sequence = sequences[i64(batch) * T + t];
    const int bank = sequence.bank, begin = sequence.begin;
    return bank < 0 ? bank : t - begin;
  }
};
