// Applies chunk n's writes: row = decay * row + weight * u[token], along each run.
// One warp for each task and slab of 32 * VEC columns. It loads BATCH steps ahead whatever the
// lengths of the runs. Bound by the bank's trip through GPU memory and by reading u from L2.
// Macros: those of plan.cuh; Bank, Work; VEC.
#include "memory/stretch.cuh"

constexpr int BATCH = VEC * sizeof(Bank) < 16 && VEC < 8 ? 8 : 4;

// `from` is set on a run's first step and `to` on its last.
struct alignas(16) Step { const Bank* from; const Work* u; Bank* to; float weight, decay; };

KERNEL(128, 6)
update(Shape shape, int n, int width, const Token* tokens, const Update* updates, const int* cuts,
       const int* update_counts, const int* latest, Strided<Bank, 3> bank, Strided<Bank, 2> versions,
       Strided<const Work, 2> u, const float* u_units, const Condensed* sums, const float* decays,
           Stretches stretches) {
  follow_previous_kernel();
  __shared__ Step staged[WARPS][32];
  Step* steps = staged[threadIdx.x / 32];
  const int lane = lane_index(), slabs = (width - 1) / (32 * VEC) + 1;
  const unsigned job = warp_index() / slabs, stream = job / shape.tasks(), task = job % shape.tasks();
  const int column = (warp_index() % slabs * 32 + lane) * VEC;
  const bool inside = column < width;
  const i64 chunk = i64(stream) * shape.N + n;
  const int count = update_counts[chunk * shape.tasks() + task];
  const float unit = u_units[chunk];
  const int begin = Task(cuts, shape, chunk, task).begin, end = begin + count;
  updates += chunk * shape.entries(), stretches = stretches.of(shape, chunk);
  const bool any_stretch = sums && stretches.count();

  float row[VEC] = {};
  for (int base = begin, stop; base < end; base = stop) {
    stop = min(base + 32, end);
    if (any_stretch) {
      if (const int many = stretches.consecutive(base / 32, 1, (end - 1) / 32)) {
        const i64 group = i64(stream) * shape.groups() + base / 32;
        _Pragma("unroll 4") for (int j = 0; j < many; j++) {
          const Condensed sum = sums[((group + j) * slabs + warp_index() % slabs) * 32 + lane];
          UNROLL for (int c = 0; c < VEC; c++) row[c] = fmaf(decays[group + j], row[c], sum.x[c]);
        }
        stop = base + many * 32;
        continue;
      }
      stop = min(base / 32 * 32 + 32, end);
    }
    Step step = {nullptr, nullptr, nullptr, 0.f, 1.f};
    if (const int i = base + lane; i < stop) {
      const Update update = updates[i];
      const bool last = i + 1 == end || updates[i + 1].first;
      const Token token = tokens[chunk * shape.C + update.token];
      Bank* home = bank.at(token.home, stream % shape.H, update.slot);
      step = {nullptr, u.at(stream, update.token), nullptr, update.weight * unit, update.decay};
      if (update.first) {
        const int version = version_before(latest, shape, chunk, token, update.slot);
        step.from = version < 0 ? home : versions.at(stream, version);
      }
      if (last) step.to = latest ? versions.at(stream, latest[chunk * shape.S + update.slot]) : home;
    }
    __syncwarp();
    steps[lane] = step;
    __syncwarp();

    for (int first = 0; first < stop - base; first += BATCH) {
      Vec<Bank, VEC> old[BATCH];
      Vec<Work, VEC> residual[BATCH];
      UNROLL for (int j = 0; j < BATCH; j++) {
        const Step step = steps[first + j];
        old[j].load_once(step.from + column, step.from && inside);
        residual[j].load(step.u + column, step.u && inside);
      }
      __syncwarp();  // keeps the compiler from sinking a load to its use
      UNROLL for (int j = 0; j < BATCH; j++) {
        const Step step = steps[first + j];
        if (step.from) {
          UNROLL for (int c = 0; c < VEC; c++) row[c] = old[j][c];
        }
        UNROLL for (int c = 0; c < VEC; c++) row[c] = fmaf(step.weight, residual[j][c], step.decay * row[c]);
        if (step.to && inside) Vec<Bank, VEC>::store(step.to + column, row);
      }
    }
  }
}
