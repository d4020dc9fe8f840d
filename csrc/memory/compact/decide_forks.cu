// Decides which pairs of copy_rows fit in a compact pool, and what becomes of each target's places.
// A row that is overwritten hands them to the first pair that reads it, or else they are freed. So
// beams trade rows with no copy and no spare room.
// It is one block. Bound by latency.
#include "common/numeric.cuh"

struct Config {
  using Source = PLANNED;  // of `sources`
  using Target = PLANNED;  // of `targets`
};

#include "memory/compact/fork.cuh"

constexpr int THREADS = 256;
constexpr int NO_PAIR = 0x7fffffff;

// Pairs that give up room come first, and then the others in order, as far as they fit.
inline void refuse_what_does_not_fit(const Allocator& pool, Fork* forks, const int* growth,
                                     int pairs, int* writers) {
  i64 left = *pool.free_count;
  for (int i = 0; i < pairs; i++) {
    left -= min(growth[i], 0);
  }
  for (int i = 0; i < pairs; i++) {
    if (growth[i] > left) {
      pool.status[forks[i].target] = NOT_COPIED;
      writers[forks[i].target] = NO_PAIR;
      forks[i].target = -1;
    } else {
      left -= max(growth[i], 0);
    }
  }
}

// `released [pairs]` gets the rows whose places are to be freed, and -1. The rest is scratch: for
// each row, the first pair that writes it and the first that reads it, and each pair's growth.
KERNEL(THREADS)
decide_forks(Allocator pool, Strided<const Config::Source, 1> sources,
             Strided<const Config::Target, 1> targets, int pairs, Fork* forks, int* released,
             int* writers, int* readers, int* growth) {
  const auto for_own_pairs = [&](auto visit) {
    for (int i = threadIdx.x; i < pairs; i += THREADS) {
      visit(i, forks[i]);
    }
    __syncthreads();
  };
  for_own_pairs([&](int i, Fork& fork) {
    const i64 source = sources(i);
    const i64 target = targets(i);
    fork = {0, -1};
    if (in_range(source, pool.P) && in_range(target, pool.P) && source != target) {
      fork = {int(source), int(target), false, pool.used[source], pool.status[source]};
      writers[source] = writers[target] = readers[source] = readers[target] = NO_PAIR;
    }
  });
  for_own_pairs([&](int i, Fork& fork) {
    if (fork.target >= 0) {
      atomicMin(writers + fork.target, i);
    }
  });
  for_own_pairs([&](int i, Fork& fork) {
    if (fork.target >= 0 && writers[fork.target] != i) {
      fork.target = -1;
    }
    growth[i] = fork.target < 0 ? 0 : fork.used - pool.used[fork.target];
  });
  if (threadIdx.x == 0) {
    refuse_what_does_not_fit(pool, forks, growth, pairs, writers);
  }
  __syncthreads();
  for_own_pairs([&](int i, Fork& fork) {
    if (fork.target >= 0) {
      atomicMin(readers + fork.source, i);
    }
  });
  for_own_pairs([&](int i, Fork& fork) {
    const bool is_live = fork.target >= 0;
    fork.inherits = is_live && writers[fork.source] != NO_PAIR && readers[fork.source] == i;
    released[i] = is_live && readers[fork.target] == NO_PAIR ? fork.target : -1;
  });
}
