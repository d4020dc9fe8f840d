// A counting sort of many pairs (routing.cuh) by expert. A block owns one segment of them, and
// `counts` is [segments, experts]. Bound by latency.
#include "common/numeric.cuh"

struct Config {
  using ExpertId = PLANNED;  // of the experts' ids
};

#include "gemm/moe/routing.cuh"

constexpr int THREADS = MAX_EXPERTS;

template <class Visit>
void for_own_pairs(const Pairs& pairs, Visit visit) {
  const int length = ceil_div(pairs.count(), int(gridDim.x));
  const int end = min(int(blockIdx.x + 1) * length, pairs.count());
  UNROLL_BY(4)
  for (int pair = blockIdx.x * length + threadIdx.x; pair < end; pair += THREADS) {
    visit(pair, pairs.expert_of(pair));
  }
}

KERNEL(THREADS)
count_pairs(Routing routing, Strided<const Config::ExpertId, 2> ids, int* counts) {
  __shared__ int own_counts[MAX_EXPERTS];
  own_counts[threadIdx.x] = 0;
  pdl_launch_dependents();
  pdl_wait();
  __syncthreads();
  for_own_pairs({routing, ids}, [&](int, int expert) {
    if (expert < routing.experts) {
      atomicAdd(own_counts + expert, 1);
    }
  });
  __syncthreads();
  if (threadIdx.x < routing.experts) {
    counts[blockIdx.x * routing.experts + threadIdx.x] = own_counts[threadIdx.x];
  }
}

// `offsets` gets each expert's end, and `places` each pair's place, or -1.
KERNEL(THREADS)
place_pairs(Routing routing, Strided<const Config::ExpertId, 2> ids, const int* counts,
            int* offsets, int* places) {
  __shared__ int next_place[MAX_EXPERTS];
  const int expert = threadIdx.x;
  pdl_launch_dependents();
  pdl_wait();
  int total = 0;
  int from_here_on = 0;  // in this segment and the later ones
  UNROLL_BY(16)
  for (int segment = 0; segment < gridDim.x; segment++) {
    const int count = expert < routing.experts ? counts[segment * routing.experts + expert] : 0;
    total += count;
    from_here_on += segment >= blockIdx.x ? count : 0;
  }
  int all_pairs = 0;
  const int end = block_inclusive_scan<THREADS>(total, all_pairs);
  next_place[expert] = end - from_here_on;
  if (blockIdx.x == 0 && expert < routing.experts) {
    offsets[expert] = end;
  }
  __syncthreads();
  for_own_pairs({routing, ids}, [&](int pair, int chosen) {
    places[pair] = chosen < routing.experts ? atomicAdd(next_place + chosen, 1) : -1;
  });
}
