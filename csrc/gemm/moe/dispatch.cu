// Quantises each token once, and stores it at the places of its pairs (routing.cuh).
// A block owns one token. Bound by GPU memory.
//
// A few pairs need no sort: with FINDS_PLACES, a warp counts those that come before its own, and
// the blocks after the tokens' find the experts' offsets in the same way.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                         // of the input
  using ExpertId = PLANNED;                      // of the experts' ids
  static constexpr bool FINDS_PLACES = PLANNED;  // whether it replaces the sort, for a few pairs
};

#include "gemm/moe/routing.cuh"
#include "gemm/scaling.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;
constexpr int MAX_TOP_K = 64;  // as in gemm/moe_inputs.py

// How many pairs sort before `pair`, were it of this expert.
inline int pairs_before(const Pairs& pairs, int expert, int pair) {
  int count = 0;
  UNROLL_BY(8)
  for (int other = lane_id(); other < pairs.count(); other += 32) {
    count += pairs.expert_of(other) < expert + (other < pair);
  }
  return __reduce_add_sync(ALL_LANES, count);
}

KERNEL(THREADS)
dispatch(Routing routing, Strided<const Config::ExpertId, 2> ids, Strided<const Config::Value, 1> x,
         int columns, int* offsets, int* places, Strided<e4m3, 1> data, Strided<float, 2> scales) {
  __shared__ int own_places[MAX_TOP_K];
  const Pairs pairs = {routing, ids};
  const int token = blockIdx.x;
  const int warp = threadIdx.x / 32;
  pdl_launch_dependents();
  pdl_wait();
  if (Config::FINDS_PLACES && token >= routing.tokens) {
    const int expert = (token - routing.tokens) * WARPS + warp;
    if (expert < routing.experts) {
      offsets[expert] = pairs_before(pairs, expert + 1, 0);
    }
    return;
  }

  Eight<Config::Value> given;
  given.load(x.at(token) + threadIdx.x * 8, threadIdx.x * 8 < columns);
  for (int j = warp; j < routing.top_k; j += WARPS) {
    const int pair = token * routing.top_k + j;
    if constexpr (Config::FINDS_PLACES) {
      const int expert = pairs.expert_of(pair);
      const int before = pairs_before(pairs, expert, pair);
      places[pair] = own_places[j] = expert < routing.experts ? before : -1;
    } else {
      own_places[j] = places[pair];
    }
  }
  __syncthreads();

  for (int left = 0; left < columns; left += THREADS * 8) {
    const int column = left + threadIdx.x * 8;
    float values[8];
    UNROLL
    for (int c = 0; c < 8; c++) {
      values[c] = given[c];
    }
    given = {};
    given.load(x.at(token) + column + THREADS * 8, column + THREADS * 8 < columns);
    const float scale = scale_row_block(values);
    for (int j = 0; j < routing.top_k && column < columns; j++) {
      if (own_places[j] >= 0) {
        store_row_block(data, scales, own_places[j], column, values, scale);
      }
    }
  }
}
