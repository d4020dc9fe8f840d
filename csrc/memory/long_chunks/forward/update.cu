// Applies chunk n's writes to the bank: row = decay * row + weight * u[token], along each run.
// A warp owns one task and one slab of 32 * VEC columns. It loads BATCH steps ahead, whatever the
// lengths of the runs. Bound by the bank's trip through GPU memory, and by reading u from L2.
//
// Macros: those of chunk.cuh and slot_map.cuh; Operand (a type); VEC (columns for a lane).
#include "memory/compact/slot_map.cuh"
#include "memory/long_chunks/chunk.cuh"

constexpr int BATCH = 4;
// Wide vectors take more registers.
constexpr int BLOCKS_PER_SM = VEC * sizeof(Bank) < 16 && VEC < 8 ? 8 : 6;

// An Update with its addresses worked out. `from` is set on a run's first step, and `to` on its
// last.
struct alignas(16) Step {
  const Bank* from;
  const Operand* u;
  Bank* to;
  float weight, decay;
};

// Takes `count` steps on this lane's columns of `row`, which carries a run from one call to the
// next.
inline void apply_steps(float (&row)[VEC], const Step* steps, int count, int column, bool inside) {
  for (int first = 0; first < count; first += BATCH) {
    Vec<Bank, VEC> old[BATCH];
    Vec<Operand, VEC> residual[BATCH];
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      const Step step = steps[first + j];
      old[j].load_streaming(step.from + column, step.from && inside);
      residual[j].load(step.u + column, step.u && inside);
    }
    __syncwarp();  // keeps the compiler from sinking a load to its use
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      const Step step = steps[first + j];
      if (step.from) {
        UNROLL
        for (int c = 0; c < VEC; c++) {
          row[c] = old[j][c];
        }
      }
      UNROLL
      for (int c = 0; c < VEC; c++) {
        row[c] = fmaf(step.weight, residual[j][c], step.decay * row[c]);
      }
      if (step.to && inside) {
        Vec<Bank, VEC>::store(step.to + column, row);
      }
    }
  }
}

// `hot_sums` is the product of the hot runs' weights with u, and is absent for short chunks.
KERNEL(128, BLOCKS_PER_SM)
update(ChunkShape shape, int n, int width, const TokenInfo* tokens, const Update* updates,
       const int* task_starts, const int* update_counts, const int* latest_versions,
       Strided<Bank, 3> banks, Strided<Bank, 2> versions, Strided<const Operand, 2> u,
       const float* u_scales, Strided<const Operand, 2> hot_sums, SlotMap map) {
  pdl_wait_then_launch();
  __shared__ Step steps_of_warp[WARPS_PER_BLOCK][32];
  Step* steps = steps_of_warp[threadIdx.x / 32];
  const int lane = lane_id();
  const int slabs = ceil_div(width, 32 * VEC);
  const unsigned slab = global_warp_id() % slabs;
  const unsigned stream = global_warp_id() / slabs / shape.tasks();
  const unsigned task = global_warp_id() / slabs % shape.tasks();
  const int column = (slab * 32 + lane) * VEC;
  const i64 chunk = i64(stream) * shape.N + n;
  const int count = update_counts[chunk * shape.tasks() + task];
  const int begin = Task(task_starts, shape, chunk, task).begin;
  const int end = begin + count;
  updates += chunk * shape.entries();

  const auto step_of = [&](int i) {
    const Update update = updates[i];
    const bool ends_run = i + 1 == end || updates[i + 1].starts_run();
    const TokenInfo token = tokens[chunk * shape.C + update.token];
    const float u_scale = u_scales[chunk * shape.C + update.token];
    Bank* in_bank = map.row(banks, token.bank, stream % shape.H, update.slot);
    const Operand* term =
        update.is_hot() ? hot_sums.at(stream, update.kind) : u.at(stream, update.token);
    Step step = {nullptr, term, nullptr, update.weight * u_scale, update.decay};
    if (update.starts_run()) {
      const int version = version_before(latest_versions, shape, chunk, token, update.slot);
      step.from = version < 0 ? in_bank : versions.at(stream, version);
    }
    if (ends_run) {
      step.to = latest_versions
                    ? versions.at(stream, latest_versions[chunk * shape.S + update.slot])
                    : in_bank;
    }
    return step;
  };

  float row[VEC] = {};
  for (int first = begin; first < end; first += 32) {
    // Each lane works out one step for all.
    Step step = {nullptr, nullptr, nullptr, 0.f, 1.f};
    if (first + lane < end) {
      step = step_of(first + lane);
    }
    __syncwarp();
    steps[lane] = step;
    __syncwarp();
    apply_steps(row, steps, min(end - first, 32), column, column < width);
  }
}
