// The gradients of k, q, beta and g. They come from the dot products that the reverse sweep left
// for each entry, and from the gradients of A and B at the pairs of entries that share a slot.
//
// As in the forward, the pairs of a long run end where its writes have decayed to nothing.
//
// Macros: those of chunk.cuh; Operand (the type of A and B).
#include "memory/chunk.cuh"

// A thread follows up to this many earlier writes by itself. The whole warp follows a longer run,
// so that it reads along one row of dA or dB.
constexpr int SHORT_RUN = 48;
constexpr int CUT_ENTRIES = 64;  // a run's later entries are cut off at a multiple of this

// Decaying a slot at a write scales all that flows through the slot past that point. So an entry
// adds `to_earlier` to the gradient of each g up to itself, and `to_later` to each one after it.
struct alignas(8) DecayTerms {
  float to_earlier, to_later;
};

// One chunk's dA and dB.
struct PairGradients {
  const Strided<const float, 1>& d_pairs;
  i64 chunk;
  int C;

  const float* row_of(const BackwardEntry& entry) const {
    return d_pairs.at(entry.is_read) + (chunk * C + entry.token) * C;
  }
};

inline float sum_over_writes(const float* d_row, LogDecay log_decay, const Write* writes, int begin,
                             int end, int step) {
  float sum = 0.f;
  UNROLL_BY(4)
  for (int j = begin; j < end; j += step) {
    const Write write = writes[j];
    sum += __ldg(d_row + write.token()) * write.weight * write.decay_until(log_decay);
  }
  return sum;
}

// The first index from `begin` to `end` that passes `test`, which then holds for all the later
// ones.
template <class Test>
int first_that(int begin, int end, Test test) {
  while (begin < end) {
    const int middle = (begin + end) / 2;
    if (test(middle)) {
      end = middle;
    } else {
      begin = middle + 1;
    }
  }
  return begin;
}

inline bool is_negligible(float decay) { return decay < NEGLIGIBLE_DECAY<Operand>; }

// The gradient of an entry's weight as it retrieves: from the starting bank, and from earlier
// writes.
inline float retrieval_gradient(const BackwardEntry& entry, const RunExtent& extent,
                                float start_dot, const Write* writes, const PairGradients& pairs) {
  const bool is_long = extent.writes_end - extent.writes_begin > SHORT_RUN;
  const float* d_row = pairs.row_of(entry);
  float gradient = entry.log_decay.decay() * start_dot +
                   sum_over_writes(d_row, entry.log_decay, writes, extent.writes_begin,
                                   is_long ? 0 : extent.writes_end, 1);
  int first_write = extent.writes_begin;
  if (is_long && is_negligible(writes[first_write].decay_until(entry.log_decay))) {
    first_write = first_that(first_write, extent.writes_end, [&](int j) {
      return !is_negligible(writes[j].decay_until(entry.log_decay));
    });
  }
  for (unsigned left = ballot(is_long); left; left &= left - 1) {
    const int owner = __ffs(left) - 1;
    const LogDecay log_decay = shfl(entry.log_decay, owner);
    const int begin = shfl(first_write, owner) + lane_id();
    const float sum = warp_sum(sum_over_writes(shfl(d_row, owner), log_decay, writes, begin,
                                               shfl(extent.writes_end, owner), 32));
    if (lane_id() == owner) {
      gradient += sum;
    }
  }
  return gradient;
}

// The gradient of sorted write i's beta * k, through the later entries of its run. It goes from the
// end, so that the threads of a long run read the same row together.
inline float sum_over_later_entries(const BackwardEntry* entries, int i, const BackwardEntry& write,
                                    int end, const PairGradients& pairs) {
  const auto has_decayed_by = [&](int j) {
    return is_negligible(entries[j].log_decay.decay_since(write.log_decay));
  };
  if (end - i > SHORT_RUN && has_decayed_by(end - 1)) {
    // Rounded up, so that neighbours still start together.
    const int groups = first_that(i / CUT_ENTRIES + 1, ceil_div(end, CUT_ENTRIES),
                                  [&](int group) { return has_decayed_by(group * CUT_ENTRIES); });
    end = min(end, groups * CUT_ENTRIES);
  }
  float sum = 0.f;
  UNROLL_BY(4)
  for (int j = end - 1; j > i; j--) {
    const BackwardEntry later = entries[j];
    sum += __ldg(pairs.row_of(later) + write.token) * later.weight *
           later.log_decay.decay_since(write.log_decay);
  }
  return sum;
}

// A thread owns one sorted entry. `d_pairs` is dA, then dB. Bound by its scattered reads.
KERNEL(128)
weight_gradients(ChunkShape shape, const TokenInfo* tokens, const SortedEntry* sorted,
                 const int* task_starts, const BackwardEntry* __restrict__ entries,
                 const RunExtent* run_extents, const Write* __restrict__ writes,
                 const float2* start_dots, const float* end_dots, Strided<const float, 1> d_pairs,
                 DecayTerms* decay_terms, float* d_weights, float* d_betas) {
  const i64 chunk = blockIdx.x / (shape.entries() / 128);
  const i64 offset = chunk * shape.entries();
  const int own = blockIdx.x % (shape.entries() / 128) * 128 + threadIdx.x;
  const int used = Task(task_starts, shape, chunk, shape.tasks() - 1).end;
  if (own - lane_id() >= used) {
    return;
  }

  // Lanes past the end repeat the last entry, and help with long runs.
  const int i = min(own, used - 1);
  entries += offset;
  const BackwardEntry entry = entries[i];
  const RunExtent extent = run_extents[offset + i];
  const int unsorted = sorted[offset + i].entry;
  const PairGradients pairs = {d_pairs, chunk, shape.C};
  const float2 dots = start_dots[offset + i];
  const float retrieving = retrieval_gradient(entry, extent, dots.x, writes + offset, pairs);
  if (own >= used) {
    return;
  }
  if (entry.is_read) {
    decay_terms[offset + i] = {entry.weight * retrieving + dots.y, 0.f};
    d_weights[offset + unsorted] = retrieving;
    return;
  }

  // A write also reaches the run's later entries, and the final bank.
  const float within_chunk = sum_over_later_entries(entries, i, entry, extent.end, pairs);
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
