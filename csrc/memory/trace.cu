// Follows each run of sorted entries, summing its log-decay and listing its writes.
// One warp for each task. Bound by L2, through which it gathers the weights and writes its records.
// Macros: those of plan.cuh.
#include "memory/stretch.cuh"

// A task's `writes` and `updates` are packed from the position of its first entry.
// With `latest`, only a sequence that outlasts the chunk is updated, into a new version. That is
// numbered by its slot, replacing the last one, or with `history` rows for each chunk, apart.
// `marks`, `spans` and `of_marks` serve the backward, and are null without one.
KERNEL(128)
trace(Shape shape, const Token* tokens, const Weights* weights, const Sorted* sorted, const int* cuts, Write* writes,
      Reach* reaches, Update* updates, int* update_counts, int* latest, int history, Mark* marks, Span* spans,
      Stretches of_updates, Stretches of_marks) {
  const int lane = lane_index();
  const i64 chunk = warp_index() / shape.tasks(), offset = chunk * shape.entries();
  const Task task(cuts, shape, chunk, warp_index() % shape.tasks());
  tokens += chunk * shape.C, weights += offset, sorted += offset;

  // The chunk's warps bring what they gather from into L2 together, in order.
  prefetch_to_l2(weights + warp_index() % shape.tasks() * TASK + lane * 4);

  int next_write = task.begin, next_update = task.begin, run_writes = 0;
  double run_log = 0;
  for (int i = task.begin + lane; i - lane < task.end; i += 32) {
    const bool live = i < task.end;
    const Sorted here = sorted[live ? i : task.begin], before = live && i > task.begin ? sorted[i - 1] : Sorted{0, -1};
    const int t = here.entry / E;
    const Token token = tokens[t];
    const Weights given = weights[here.entry];
    const bool first = before.slot != here.slot || before.entry / E < token.begin;
    const bool is_write = live && here.entry % E < WRITES, is_update = is_write && (!latest || token.end > shape.C);

    const Log log = Log::of(running_sum<double>(given.log_decay, first, run_log));
    const int earlier = running_sum<int>(is_write, first, run_writes) - is_write;
    const unsigned write_lanes = ballot(is_write), update_lanes = ballot(is_update);
    const int write = next_write + __popc(write_lanes & lanes_below());
    const int update = next_update + __popc(update_lanes & lanes_below());
    next_write += __popc(write_lanes), next_update += __popc(update_lanes);
    if (!live) continue;

    const float weight = token.beta * given.weight;
    reaches[offset + i] = {write - earlier, write, log};
    if (is_write) writes[offset + write] = {t, weight, log};
    if (is_update) updates[offset + update] = {short(t), earlier == 0, here.slot, weight, expf(given.log_decay)};
    if (is_update && update % 32 == 0 && earlier > 32) of_updates.of(shape, chunk).add(update / 32 - 1);
    if (is_update && latest && earlier == 0)
      latest[chunk * shape.S + here.slot] = chunk % shape.N * history + (history && history < shape.S ? i : here.slot);
    if (marks) {
      marks[offset + i] = {short(t), !is_write, first, given.weight, log};
      spans[offset + i] = {write - earlier, write};
    }
  }
  if (lane == 0) update_counts[warp_index()] = next_update - task.begin;
  if (!marks) return;

  // Back through the runs: where each ends, and how much a write decays until then.
  __syncwarp();
  int run_left = 0;
  for (int i = task.end - 1 - lane; i + lane >= task.begin; i -= 32) {
    const bool live = i >= task.begin, last = !live || i + 1 == task.end || marks[offset + i + 1].first;
    const int end = i + running_sum(1, last, run_left);
    if (!live) continue;
    const Mark mark = marks[offset + i];
    if (i % 32 == 0 && !mark.first && end - i > 32) of_marks.of(shape, chunk).add(i / 32);
    const float until_end = marks[offset + end - 1].log.decay_since(mark.log);
    spans[offset + i].end = end, spans[offset + i].until_end = until_end;
  }
}

// Carries each slot's latest version on through the chunks that leave it alone, until its
// sequence ends. One thread for each slot of each stream.
KERNEL(256)
inherit(Shape shape, const Token* tokens, int* latest, i64 total) {
  const i64 index = blockIdx.x * 256ll + threadIdx.x, stream = index / shape.S;
  if (index >= total) return;
  int version = -1;
  for (i64 chunk = stream * shape.N; chunk < (stream + 1) * shape.N - 1; chunk++) {
    int& own = latest[chunk * shape.S + index % shape.S];
    const bool new_sequence = tokens[(chunk + 1) * shape.C - 1].begin >= 0;
    own = version = own >= 0 || new_sequence ? own : version;
  }
}
