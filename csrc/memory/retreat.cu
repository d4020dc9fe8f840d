// Takes the bank's gradient back through chunk n, for one slab of `width` columns:
//   d_bank[slot] = decay * d_bank[slot] + sum over the run of decay(start -> t) * (q dy[t] - k dv[t])
// On the way, each entry's dy or -dv is multiplied with the slot's starting row, as is d_bank.
// One warp for each task, from its last entry to its first. Bound by GPU memory and L2, as update.cu.
// Macros: those of plan.cuh; Bank, Work; VEC; PACKED (documents share the initial bank).
#include "memory/stretch.cuh"

constexpr int BATCH = VEC * sizeof(Bank) < 16 && VEC < 8 ? 8 : 4;
using Piece = Vec<Bank, VEC>;

// With PACKED, d_bank holds only what a document passes back to its own earlier chunks, and is zero
// elsewhere. A run that began from the initial bank adds to d_initial instead.
enum Action { RESUME = 1, CLEAR = 2, PASS_BACK = 4, DELIVER = 8 };

// `start` is the slot's starting row, set where the walk enters a run.
struct alignas(16) Step { const Bank* start; const Work* incoming; int slot, actions; float weight, decay; };

// `incoming` is dv, then dy, in `units`. `dots` gets two sums for each sorted entry.
KERNEL(128, 4)
retreat(Shape shape, int n, int width, const Token* tokens, const Sorted* sorted, const Mark* marks, const int* latest,
        Strided<const Bank, 3> bank, Strided<const Bank, 2> versions, Strided<const Work, 3> incoming,
        const float* dv_units, const float* dy_units, const Condensed* sums, float* dots, Stretches stretches,
        Strided<Bank, 2> d_bank, Strided<float, 2> d_initial, const int* cuts) {
  follow_previous_kernel();
  __shared__ Step staged[WARPS][32];
  Step* steps = staged[threadIdx.x / 32];
  const int lane = lane_index(), column = lane * VEC;
  const bool inside = column < width;
  const unsigned stream = warp_index() / shape.tasks();
  const i64 chunk = i64(stream) * shape.N + n, offset = chunk * shape.entries();
  const Task task(cuts, shape, chunk, warp_index() % shape.tasks());
  const float dv_unit = -dv_units[chunk], dy_unit = dy_units[chunk];
  tokens += chunk * shape.C, sorted += offset, marks += offset, dots += offset * 2;
  Bank* const gradient = d_bank.at(stream) + column;
  const i64 pitch = d_bank.strides[1];
  stretches = stretches.of(shape, chunk);
  const bool any_stretch = sums && stretches.count();

  float sum[VEC] = {}, start[VEC] = {};
  for (int top = task.end - 1, bottom; top >= task.begin; top = bottom - 1) {
    bottom = max(top - 31, task.begin);
    if (any_stretch) {
      if (const int many = stretches.consecutive(top / 32, -1, task.begin / 32)) {
        _Pragma("unroll 4") for (int j = 0; j < many; j++) {
          const Condensed part = sums[(i64(stream) * shape.groups() + top / 32 - j) * 32 + lane];
          UNROLL for (int c = 0; c < VEC; c++) sum[c] += part.x[c];
        }
        bottom = top + 1 - many * 32;
        continue;
      }
      bottom = max(top / 32 * 32, task.begin);
    }
    Step step = {};
    bool is_read = false;
    if (const int i = top - lane; i >= bottom) {
      const Mark mark = marks[i];
      const Token token = tokens[mark.token];
      const int slot = sorted[i].slot, version = version_before(latest, shape, chunk, token, slot);
      const float decay = mark.log.decay();
      const bool passes_back = !PACKED || version >= 0;
      is_read = mark.is_read;
      const float weight = mark.weight * decay * (is_read ? dy_unit : dv_unit);
      step = {nullptr, incoming.at(is_read, stream, mark.token), slot, 0, weight, decay};
      if (i + 1 == task.end || marks[i + 1].first) {
        step.start = version < 0 ? bank.at(token.home, stream % shape.H, slot) : versions.at(stream, version);
        if (token.end > shape.C) step.actions = passes_back ? RESUME : RESUME | CLEAR;
        UNROLL for (int c = 0; c < 32 * VEC; c += 128 / sizeof(Bank))
          if (c < width) prefetch_to_l2(step.start + c), prefetch_to_l2(d_bank.at(stream, slot) + c);
      }
      if (mark.first && passes_back) step.actions |= PASS_BACK;
      // The documents that begin in this chunk deliver one sum for the slot between them.
      else if (mark.first && (i == task.begin || sorted[i - 1].slot != slot || tokens[marks[i - 1].token].begin < 0))
        step.actions |= DELIVER;
    }
    const unsigned reads = ballot(is_read);
    __syncwarp();
    steps[lane] = step;
    __syncwarp();

    for (int first = 0; first <= top - bottom; first += BATCH) {
      Piece starts[BATCH], later[BATCH];
      Vec<Work, VEC> rows[BATCH];
      float dot[BATCH * 2] = {};
      UNROLL for (int j = 0; j < BATCH; j++) {
        const Step step = steps[first + j];
        starts[j].load_once(step.start + column, step.start && inside);
        later[j].load_once(gradient + step.slot * pitch, step.actions & RESUME && inside);
        rows[j].load(step.incoming + column, step.incoming && inside);
      }
      __syncwarp();  // keeps the compiler from sinking a load to its use
      if (inside) {
        UNROLL for (int j = 0; j < BATCH; j++) {
          const Step step = steps[first + j];
          if (step.start) {
            UNROLL for (int c = 0; c < VEC; c++) start[c] = starts[j][c];
          }
          if (step.actions & RESUME) {
            UNROLL for (int c = 0; c < VEC; c++) sum[c] = step.decay * later[j][c], dot[j * 2 + 1] += sum[c] * start[c];
          }
          UNROLL for (int c = 0; c < VEC; c++) sum[c] += step.weight * rows[j][c], dot[j * 2] += rows[j][c] * start[c];
          if (PACKED && step.actions & CLEAR) {
            const float zeros[VEC] = {};
            Piece::store(gradient + step.slot * pitch, zeros);
          }
          if (step.actions & PASS_BACK) Piece::store(gradient + step.slot * pitch, sum);
          if (PACKED && step.actions & DELIVER) {
            constexpr int PART = at_most(VEC, 4);
            float* total = d_initial.at(stream, step.slot) + column;
            Vec<float, PART> so_far[VEC / PART];
            UNROLL for (int p = 0; p < VEC / PART; p++) so_far[p].load_once(total + p * PART);
            UNROLL for (int c = 0; c < VEC; c++) sum[c] += so_far[c / PART][c % PART];
            UNROLL for (int c = 0; c < VEC; c += PART) Vec<float, PART>::store(total + c, sum + c);
          }
          if (PACKED && step.actions & (PASS_BACK | DELIVER)) {
            UNROLL for (int c = 0; c < VEC; c++) sum[c] = 0.f;
          }
        }
      }
      fold<BATCH * 2, 1>(dot);
      const int which = fold_start<BATCH * 2, 1>(), j = first + which / 2;
      const float unit = which % 2 ? 1.f : reads >> j & 1 ? dy_unit : dv_unit;
      // The only addition to this address in the launch, so the order is that of the slabs.
      if (lane % (16 / BATCH) == 0 && top - j >= bottom) atomicAdd(dots + (top - j) * 2 + which % 2, dot[0] * unit);
    }
  }
}
