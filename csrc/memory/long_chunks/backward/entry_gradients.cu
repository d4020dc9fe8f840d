// The gradients of k, q, beta and g. They come from the dot products that the reverse sweep left
// for each entry, and from the gradients of A and B at the pairs of entries that share a slot.
//
// Macros: those of chunk.cuh.
#include "memory/long_chunks/backward/pair_gradients.cuh"

// Decaying a slot at a write scales all that flows through the slot past that point. So an entry
// adds `to_earlier` to the gradient of each g up to itself, and `to_later` to each one after it.
struct alignas(8) DecayTerms {
  float to_earlier, to_later;
};

// For sorted entry i of a short run. It takes the later entries from the end, so that the run's
// threads read the same row together.
inline PairSums sum_pairs(const BackwardEntry* entries, int i, const RunExtent& extent,
                          const Write* writes, const PairGradients& pairs) {
  const BackwardEntry entry = entries[i];
  PairSums sums = {};
  UNROLL_BY(4)
  for (int j = extent.writes_begin; j < extent.writes_end; j++) {
    const Write write = writes[j];
    sums.from_earlier += __ldg(pairs.row_of(entry) + write.token()) * write.weight *
                         write.decay_until(entry.log_decay);
  }
  UNROLL_BY(4)
  for (int j = entry.is_read ? i : extent.end - 1; j > i; j--) {
    const BackwardEntry later = entries[j];
    sums.from_later += __ldg(pairs.row_of(later) + entry.token) * later.weight *
                       later.log_decay.decay_since(entry.log_decay);
  }
  return sums;
}

// A thread owns one sorted entry. `d_pairs` is dA, then dB. Bound by its scattered reads.
KERNEL(128)
weight_gradients(ChunkShape shape, const TokenInfo* tokens, const SortedEntry* sorted,
                 const int* task_starts, const BackwardEntry* __restrict__ entries,
                 const RunExtent* run_extents, const Write* __restrict__ writes,
                 const float2* start_dots, const float* end_dots, Strided<const float, 1> d_pairs,
                 const PairSums* pair_sums, DecayTerms* decay_terms, float* d_weights,
                 float* d_betas) {
  const i64 chunk = blockIdx.x / (shape.entries() / 128);
  const i64 offset = chunk * shape.entries();
  const int i = blockIdx.x % (shape.entries() / 128) * 128 + threadIdx.x;
  if (i >= Task(task_starts, shape, chunk, shape.tasks() - 1).end) {
    return;
  }
  entries += offset;
  const BackwardEntry entry = entries[i];
  const RunExtent extent = run_extents[offset + i];
  const int unsorted = sorted[offset + i].entry;
  const PairGradients pairs = {d_pairs, chunk, shape.C};
  const float2 dots = start_dots[offset + i];
  const PairSums sums = extent.pairs_are_summed
                            ? pair_sums[offset + i]
                            : sum_pairs(entries, i, extent, writes + offset, pairs);

  // An entry retrieves from the starting bank, and from earlier writes.
  const float retrieving = entry.log_decay.decay() * dots.x + sums.from_earlier;
  if (entry.is_read) {
    decay_terms[offset + i] = {entry.weight * retrieving + dots.y, 0.f};
    d_weights[offset + unsorted] = retrieving;
    return;
  }

  // A write also reaches the run's later entries, and the final bank.
  const float within_chunk = sums.from_later;
  const i64 write = (chunk * shape.C + entry.token) * WRITES + unsorted % ENTRIES;
  const float beta = tokens[chunk * shape.C + entry.token].beta;
  const float past_chunk = extent.decay_to_end * end_dots[write];
  decay_terms[offset + i] = {entry.weight * (retrieving - beta * within_chunk) + dots.y,
                             entry.weight * beta * past_chunk};
  d_weights[offset + unsorted] = retrieving + beta * (within_chunk + past_chunk);
  d_betas[write] = entry.weight * (within_chunk + past_chunk);
}

// A warp owns one task, and sums the terms along its runs: backwards, and then forwards.
KERNEL(128)
decay_gradients(ChunkShape shape, const SortedEntry* sorted, const int* task_starts,
                const BackwardEntry* entries, DecayTerms* decay_terms, float* d_decays) {
  const int lane = lane_id();
  const i64 chunk = global_warp_id() / shape.tasks();
  const i64 offset = chunk * shape.entries();
  const Task task(task_starts, shape, chunk, global_warp_id() % shape.tasks());
  sorted += offset;
  entries += offset;
  decay_terms += offset;

  double carry = 0;
  for (int i = task.end - 1 - lane; i + lane >= task.begin; i -= 32) {
    const bool live = i >= task.begin;
    const bool ends_run = !live || i + 1 == task.end || entries[i + 1].starts_run;
    const double sum =
        segmented_scan<double>(live ? decay_terms[i].to_earlier : 0.f, ends_run, carry);
    if (live) {
      decay_terms[i].to_earlier = sum;
    }
  }
  __syncwarp();
  for (int i = task.begin + lane; i - lane < task.end; i += 32) {
    const bool live = i < task.end;
    const DecayTerms terms = live ? decay_terms[i] : DecayTerms{};
    const BackwardEntry entry = entries[live ? i : task.begin];
    const double from_earlier =
        segmented_scan<double>(terms.to_later, entry.starts_run, carry) - terms.to_later;
    if (live && !entry.is_read) {
      d_decays[(chunk * shape.C + entry.token) * WRITES + sorted[i].entry % ENTRIES] =
          terms.to_earlier + from_earlier;
    }
  }
}
