// The gradients of k, q, beta and g, from the dot products that the sweep left for each entry and
// from the gradients of A and B at the pairs of entries that share a slot.
// Macros: those of plan.cuh.
#include "memory/plan.cuh"

// Decaying a slot at a write scales all that flows through the slot past that point. An entry adds
// `from_here` to the gradient of each g up to itself, and `onward` to that of each later one.
struct alignas(8) Flow { float from_here, onward; };

// One thread for each sorted entry. `d_pairs` is dA, then dB. Bound by its scattered reads.
KERNEL(128)
weight_gradients(Shape shape, const Token* tokens, const Sorted* sorted, const int* cuts,
                 const Mark* __restrict__ marks, const Span* spans, const Write* __restrict__ writes,
                 const float2* start_dots, const float* end_dots, Strided<const float, 1> d_pairs, Flow* flows,
                 float* d_weights, float* d_betas) {
  const i64 chunk = blockIdx.x / (shape.entries() / 128), offset = chunk * shape.entries();
  const int own = blockIdx.x % (shape.entries() / 128) * 128 + threadIdx.x,
      count = Task(cuts, shape, chunk, shape.tasks() - 1).end;
  if (own - lane_index() >= count) return;
  const int i = min(own, count - 1);
  marks += offset, writes += offset;
  const Mark mark = marks[i];
  const Span span = spans[offset + i];
  const int entry = sorted[offset + i].entry;
  const auto d_pairs_of = [&](const Mark& later) {
    return d_pairs.at(later.is_read) + (chunk * shape.C + later.token) * shape.C;
  };

  // As a taker: from the starting bank, and from the run's earlier writes. The whole warp follows a
  // long list of those, so that it reads along one row of d_pairs.
  const float2 dots = start_dots[offset + i];
  const auto take = [&](const float* row, Log log, int first, int end, int step) {
    float sum = 0.f;
    _Pragma("unroll 4") for (int j = first; j < end; j += step) {
      const Write write = writes[j];
      sum += __ldg(row + write.token) * write.weight * log.decay_since(write.log);
    }
    return sum;
  };
  const bool is_long = span.writes_end - span.writes_begin > 48;
  float taken = mark.log.decay() * dots.x + take(d_pairs_of(mark), mark.log, span.writes_begin,
      is_long ? 0 : span.writes_end, 1);
  for (unsigned todo = ballot(is_long); todo; todo &= todo - 1) {
    const int owner = __ffs(todo) - 1;
    const Log log = {from_lane(mark.log.high, owner), from_lane(mark.log.low, owner)};
    float sum = take(from_lane(d_pairs_of(mark), owner), log, from_lane(span.writes_begin, owner) + lane_index(),
        from_lane(span.writes_end, owner), 32);
    fold<1, 1>(&sum);
    if (lane_index() == owner) taken += sum;
  }
  if (own >= count) return;
  if (mark.is_read) {
    flows[offset + i] = {mark.weight * taken + dots.y, 0.f};
    d_weights[offset + entry] = taken;
    return;
  }

  // As a giver: to the run's later entries, and to the final bank.
  float given = 0.f;
  // From the end, so that the threads of a long run read the same row together.
  _Pragma("unroll 4") for (int j = span.end - 1; j > i; j--) {
    const Mark later = marks[j];
    given += __ldg(d_pairs_of(later) + mark.token) * later.weight * later.log.decay_since(mark.log);
  }
  const i64 write = (chunk * shape.C + mark.token) * WRITES + entry % E;
  const float beta = tokens[chunk * shape.C + mark.token].beta, left = span.until_end * end_dots[write];
  flows[offset + i] = {mark.weight * (taken - beta * given) + dots.y, mark.weight * beta * left};
  d_weights[offset + entry] = taken + beta * (given + left);
  d_betas[write] = mark.weight * (given + left);
}

// One warp for each task sums the flows along its runs, backwards and then forwards.
KERNEL(128)
decay_gradients(Shape shape, const Sorted* sorted, const int* cuts, const Mark* marks, Flow* flows, float* d_decays) {
  const int lane = lane_index();
  const i64 chunk = warp_index() / shape.tasks(), offset = chunk * shape.entries();
  const Task task(cuts, shape, chunk, warp_index() % shape.tasks());
  sorted += offset, marks += offset, flows += offset;

  double carry = 0;
  for (int i = task.end - 1 - lane; i + lane >= task.begin; i -= 32) {
    const bool live = i >= task.begin, last = !live || i + 1 == task.end || marks[i + 1].first;
    const double sum = running_sum<double>(live ? flows[i].from_here : 0.f, last, carry);
    if (live) flows[i].from_here = sum;
  }
  __syncwarp();
  for (int i = task.begin + lane; i - lane < task.end; i += 32) {
    const bool live = i < task.end;
    const Flow flow = live ? flows[i] : Flow{};
    const Mark mark = marks[live ? i : task.begin];
    const double earlier = running_sum<double>(flow.onward, mark.first, carry) - flow.onward;
    if (live && !mark.is_read)
      d_decays[(chunk * shape.C + mark.token) * WRITES + sorted[i].entry % E] = flow.from_here + earlier;
  }
}
