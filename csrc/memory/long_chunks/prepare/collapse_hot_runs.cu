// Moves each hot run (hot_runs.cuh) from its task's updates into a row of the chunk's hot weights,
// and leaves one update in its place:
//   row = (the run's whole decay) * row + scale * (hot_weights @ u)[its row]
// A warp owns one task. Bound by the latency of its longest run. With no hot run it ends at once.
//
// Macros: those of chunk.cuh; Operand (the matrix's type).
#include "memory/long_chunks/hot_runs.cuh"
#include "memory/long_chunks/scaling.cuh"
#include "memory/long_chunks/shared_row.cuh"

// The product of x over this lane and all before it.
inline float prefix_product(float x) {
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const float earlier = shfl(x, lane_id() - step);
    if (lane_id() >= step) {
      x *= earlier;
    }
  }
  return x;
}

// Where the run that goes on at `from` ends.
inline int end_of_run(const Update* updates, int from, int end) {
  for (;; from += 32) {
    const int i = from + lane_id();
    if (const unsigned past = ballot(i >= end || updates[i].starts_run())) {
      return from + __ffs(past) - 1;
    }
  }
}

// Stores each write's weight, decayed to the run's end, at its token. Returns the run's one update.
inline Update collapse(const Update* updates, int begin, int end, int C, int hot_row, Operand* to) {
  const int lane = lane_id();
  const SharedRow weights(C, C);
  float later_decay = 1.f;
  float total = 0.f;
  for (int i = end - 1 - lane; i + lane >= begin; i -= 32) {
    const Update update = updates[max(i, begin)];
    const float decay_from_here = later_decay * prefix_product(i >= begin ? update.decay : 1.f);
    const float decay_after = shfl(decay_from_here, lane - 1);
    if (i >= begin) {
      const float weight = update.weight * (lane ? decay_after : later_decay);
      weights.values[update.token] = weight;
      total += fabsf(weight);
    }
    later_decay = shfl(decay_from_here, 31);
  }
  __syncwarp();
  const float scale = scale_for<0>(warp_sum(total));
  weights.store(to, reciprocal_of_scale(scale), 1 << HOT_WEIGHT_BITS);
  return {updates[begin].token, short(hot_row), updates[begin].slot, scale, later_decay};
}

// `hot_weights` is [capacity, C] for each chunk.
KERNEL(128)
collapse_hot_runs(ChunkShape shape, int capacity, const TokenInfo* tokens, const int* task_starts,
                  Update* updates, int* update_counts, HotRuns* hot_runs, Operand* hot_weights) {
  const int lane = lane_id();
  const i64 chunk = global_warp_id() / shape.tasks();
  const int threshold = hot_runs[chunk].threshold(capacity);
  const int count = update_counts[global_warp_id()];
  if (!threshold || count <= threshold) {
    return;
  }
  tokens += chunk * shape.C;
  updates += chunk * shape.entries();
  updates += Task(task_starts, shape, chunk, global_warp_id() % shape.tasks()).begin;

  int kept = 0;
  for (int first = 0; first < count;) {
    // Keep the updates up to the next hot run.
    const int i = first + lane;
    const Update update = updates[min(i, count - 1)];
    const Update later = updates[min(i + threshold, count - 1)];
    const bool starts_hot_run = update.starts_run() && i + threshold < count &&
                                later.slot == update.slot &&
                                tokens[later.token].begin <= update.token;
    const unsigned hot_lanes = ballot(starts_hot_run);
    const int cold = hot_lanes ? __ffs(hot_lanes) - 1 : min(32, count - first);
    __syncwarp();
    if (lane < cold) {
      updates[kept + lane] = update;
    }
    kept += cold;
    first += cold;
    if (!hot_lanes) {
      continue;
    }

    const int hot_row = shfl(lane ? 0 : atomicAdd(&hot_runs[chunk].rows, 1), 0);
    const int end = end_of_run(updates, first + threshold, count);
    Operand* to = hot_weights + (chunk * capacity + hot_row) * shape.C;
    const Update whole = collapse(updates, first, end, shape.C, hot_row, to);
    __syncwarp();
    if (lane == 0) {
      updates[kept] = whole;
    }
    kept++;
    first = end;
  }
  if (lane == 0) {
    update_counts[global_warp_id()] = kept;
  }
}
