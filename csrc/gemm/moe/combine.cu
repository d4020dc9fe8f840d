// Adds up each token's results from its experts, weighted, in the order of its choices.
// A thread owns eight columns of one token. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;     // of the experts' results
  using ExpertId = PLANNED;  // of the experts' ids
  using Weight = PLANNED;    // of the routing weights
};

#include "gemm/moe/routing.cuh"
#include "gemm/scaling.cuh"

constexpr int THREADS = 128;
constexpr int BATCH = 8;  // rows that a thread has in flight

KERNEL(THREADS)
combine(Routing routing, Strided<const Config::ExpertId, 2> ids,
        Strided<const Config::Weight, 2> weights, const int* places,
        Strided<const Config::Value, 1> results, int columns, Strided<Config::Value, 1> y) {
  const unsigned blocks_per_token = ceil_div(columns, THREADS * 8);
  const unsigned token = blockIdx.x / blocks_per_token;
  const int column = (blockIdx.x % blocks_per_token * THREADS + threadIdx.x) * 8;
  pdl_launch_dependents();
  pdl_wait();
  if (column >= columns) {
    return;
  }

  float sums[8] = {};
  for (int first = 0; first < routing.top_k; first += BATCH) {
    int own_places[BATCH];
    float factors[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      const int j = min(first + i, routing.top_k - 1);
      const float weight = to_float(weights(token, j));
      own_places[i] = first + i < routing.top_k ? places[token * routing.top_k + j] : -1;
      factors[i] = ids(token, j) >= routing.experts ? not_a_number()
                   : own_places[i] < 0              ? 0.f
                                                    : weight;
    }
    Eight<Config::Value> rows[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      rows[i].load(results.at(own_places[i]) + column, own_places[i] >= 0);
    }
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      UNROLL
      for (int c = 0; c < 8; c++) {
        sums[c] = fmaf(factors[i], rows[i][c], sums[c]);
      }
    }
  }
  constexpr int VEC = Eight<Config::Value>::VEC;
  UNROLL
  for (int c = 0; c < 8; c += VEC) {
    Vec<Config::Value, VEC>::store(y.at(token) + column + c, sums + c);
  }
}
