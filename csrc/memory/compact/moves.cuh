// Has a whole block copy a list of rows, converting their type.
#pragma once
#include "common/tensor.cuh"

template <class From, class To>
struct alignas(16) Move {
  const From* from;  // null for no move
  To* to;
};

// The list lies in shared memory, and a barrier has followed its filling.
template <int THREADS, int VEC, class From, class To>
void copy_listed_rows(const Move<From, To>* moves, int count, int D) {
  constexpr int IN_FLIGHT = 4;
  const unsigned vectors = D / VEC;
  const unsigned jobs = count * vectors;
  for (unsigned first = threadIdx.x; first < jobs; first += IN_FLIGHT * THREADS) {
    Vec<From, VEC> values[IN_FLIGHT];
    To* targets[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; i++) {
      const unsigned job = min(first + i * THREADS, jobs - 1);
      const Move<From, To> move = moves[job / vectors];
      const unsigned column = job % vectors * VEC;
      const bool is_live = first + i * THREADS < jobs && move.from;
      values[i].load_streaming(move.from + column, is_live);
      targets[i] = is_live ? move.to + column : nullptr;
    }
    UNROLL
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (targets[i]) {
        store_words<VEC * sizeof(To)>(targets[i], values[i].template as<To>().words);
      }
    }
  }
}
