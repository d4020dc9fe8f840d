// Two entries of a run, of which the earlier is a write, are a pair. The gradients of A and B at
// their two tokens reach the weights of both.
#pragma once
#include "memory/long_chunks/backward/work_list.cuh"
#include "memory/long_chunks/chunk.cuh"

// One chunk's dA and dB.
struct PairGradients {
  const Strided<const float, 1>& d_pairs;
  i64 chunk;
  int C;

  const float* row_of(const BackwardEntry& entry) const {
    return d_pairs.at(entry.is_read) + (chunk * C + entry.token) * C;
  }
};

// What a sorted entry's pairs add to the gradients of its weight, as it retrieves from earlier
// writes, and of its beta * k, as later entries retrieve from it.
struct alignas(8) PairSums {
  float from_earlier, from_later;
};

// A run is long if its entries times its writes pass this. It then has more than 32 entries.
constexpr int MAX_SHORT_RUN_PAIRS = 48 * 48;

// The first entries of one chunk's long runs.
inline WorkList long_runs_of(int* tables, const ChunkShape& shape, i64 chunk) {
  return {tables + chunk * (1 + shape.groups())};
}
