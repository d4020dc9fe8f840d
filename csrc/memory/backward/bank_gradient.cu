// Takes the bank's gradient back through chunk n, for one slab of `width` columns:
//   d_bank[slot] = decay * d_bank[slot] + sum over the run of decay(0 -> t) * (q dy[t] - k dv[t])
// On the way, each entry's dy or -dv is multiplied with the slot's starting row, as is d_bank.
//
// A warp owns one task, and goes from its last entry to its first. Bound by GPU memory and L2.
//
// Macros: those of chunk.cuh; Bank, Operand (types); VEC (columns for a lane); PACKED (documents
// share the initial bank).
#include "memory/hot_groups.cuh"

// Wide vectors take more registers.
constexpr int BATCH = VEC * sizeof(Bank) < 16 && VEC < 8 ? 8 : 4;

using RowVector = Vec<Bank, VEC>;

// With PACKED, d_bank holds only what a document passes back to its own earlier chunks, and is zero
// elsewhere. A run that began from the initial bank adds to d_initial instead.
enum Action {
  LOAD_D_BANK = 1,
  CLEAR_D_BANK = 2,
  STORE_D_BANK = 4,
  ADD_TO_D_INITIAL = 8,
};

// A sorted entry with its addresses worked out.
struct alignas(16) Step {
  const Bank* start_row;    // the slot's, set on a run's last entry
  const Operand* gradient;  // the token's dv for a write, or its dy for a read
  int slot;
  int actions;
  float weight, decay;
};

// This lane's columns of the run that the warp is in.
struct RunGradient {
  Bank* d_bank;  // of the stream, at this lane's column
  i64 pitch;
  const Strided<float, 2>& d_initial;
  unsigned stream;
  int column;
  float sum[VEC] = {};
  float start[VEC] = {};

  void add_to_d_initial(int slot) {
    constexpr int PART = const_min(VEC, 4);
    float* total = d_initial.at(stream, slot) + column;
    Vec<float, PART> so_far[VEC / PART];
    UNROLL
    for (int p = 0; p < VEC / PART; p++) {
      so_far[p].load_streaming(total + p * PART);
    }
    UNROLL
    for (int c = 0; c < VEC; c++) {
      sum[c] += so_far[c / PART][c % PART];
    }
    UNROLL
    for (int c = 0; c < VEC; c += PART) {
      Vec<float, PART>::store(total + c, sum + c);
    }
  }

  // `dots` gets the starting row's products: with the token's gradient, and with the bank's.
  void take_step(const Step& step, const RowVector& start_row, const RowVector& later,
                 const Vec<Operand, VEC>& gradient, float* dots) {
    if (step.start_row) {
      UNROLL
      for (int c = 0; c < VEC; c++) {
        start[c] = start_row[c];
      }
    }
    if (step.actions & LOAD_D_BANK) {
      UNROLL
      for (int c = 0; c < VEC; c++) {
        sum[c] = step.decay * later[c];
        dots[1] += sum[c] * start[c];
      }
    }
    UNROLL
    for (int c = 0; c < VEC; c++) {
      sum[c] += step.weight * gradient[c];
      dots[0] += gradient[c] * start[c];
    }
    if (PACKED && step.actions & CLEAR_D_BANK) {
      const float zeros[VEC] = {};
      RowVector::store(d_bank + step.slot * pitch, zeros);
    }
    if (step.actions & STORE_D_BANK) {
      RowVector::store(d_bank + step.slot * pitch, sum);
    }
    if (PACKED && step.actions & ADD_TO_D_INITIAL) {
      add_to_d_initial(step.slot);
    }
    if (PACKED && step.actions & (STORE_D_BANK | ADD_TO_D_INITIAL)) {
      UNROLL
      for (int c = 0; c < VEC; c++) {
        sum[c] = 0.f;
      }
    }
  }

  void take_batch(const Step* steps, bool inside, float (&dots)[BATCH * 2]) {
    RowVector start_rows[BATCH];
    RowVector later[BATCH];
    Vec<Operand, VEC> gradients[BATCH];
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      const Step step = steps[j];
      start_rows[j].load_streaming(step.start_row + column, step.start_row && inside);
      later[j].load_streaming(d_bank + step.slot * pitch, step.actions & LOAD_D_BANK && inside);
      gradients[j].load(step.gradient + column, step.gradient && inside);
    }
    __syncwarp();  // keeps the compiler from sinking a load to its use
    if (inside) {
      UNROLL
      for (int j = 0; j < BATCH; j++) {
        const Step step = steps[j];
        take_step(step, start_rows[j], later[j], gradients[j], dots + j * 2);
      }
    }
  }
};

// `dv_dy` is dv, then dy. `start_dots` gets two sums for each sorted entry. `hot_sums` comes from
// reduce_hot_gradients.cu, and is null for short chunks.
KERNEL(128, 4)
bank_gradient(ChunkShape shape, int n, int width, const TokenInfo* tokens,
              const SortedEntry* sorted, const BackwardEntry* entries, const int* latest_versions,
              Strided<const Bank, 3> banks, Strided<const Bank, 2> versions,
              Strided<const Operand, 3> dv_dy, const float* dv_scales, const float* dy_scales,
              const HotSum<VEC>* hot_sums, float* start_dots, int* hot_groups,
              Strided<Bank, 2> d_banks, Strided<float, 2> d_initial, const int* task_starts) {
  pdl_wait_then_launch();
  __shared__ Step steps_of_warp[WARPS_PER_BLOCK][32];
  Step* steps = steps_of_warp[threadIdx.x / 32];
  const int lane = lane_id();
  const int column = lane * VEC;
  const unsigned stream = global_warp_id() / shape.tasks();
  const i64 chunk = i64(stream) * shape.N + n;
  const i64 offset = chunk * shape.entries();
  const Task task(task_starts, shape, chunk, global_warp_id() % shape.tasks());
  tokens += chunk * shape.C;
  sorted += offset;
  entries += offset;
  start_dots += offset * 2;
  const HotGroups hot(hot_groups, shape, chunk);
  const bool any_hot = hot_sums && hot.count();

  const auto step_of = [&](int i, float& scale) {
    const BackwardEntry entry = entries[i];
    const TokenInfo token = tokens[entry.token];
    const int slot = sorted[i].slot;
    const int version = version_before(latest_versions, shape, chunk, token, slot);
    const float decay = entry.log_decay.decay();
    const bool passes_back = !PACKED || version >= 0;
    scale = (entry.is_read ? dy_scales : dv_scales)[chunk * shape.C + entry.token];
    scale = entry.is_read ? scale : -scale;
    const float weight = entry.weight * decay * scale;
    Step step = {nullptr, dv_dy.at(entry.is_read, stream, entry.token), slot, 0, weight, decay};
    if (i + 1 == task.end || entries[i + 1].starts_run) {
      step.start_row =
          version < 0 ? banks.at(token.bank, stream % shape.H, slot) : versions.at(stream, version);
      if (token.end > shape.C) {
        step.actions = passes_back ? LOAD_D_BANK : LOAD_D_BANK | CLEAR_D_BANK;
      }
      UNROLL
      for (int c = 0; c < 32 * VEC; c += 128 / sizeof(Bank)) {
        if (c < width) {
          prefetch_to_l2(step.start_row + c);
          prefetch_to_l2(d_banks.at(stream, slot) + c);
        }
      }
    }
    if (entry.starts_run && passes_back) {
      step.actions |= STORE_D_BANK;
    } else if (entry.starts_run) {
      // The documents that begin in this chunk add one sum for the slot between them.
      const bool is_first =
          i == task.begin || sorted[i - 1].slot != slot || tokens[entries[i - 1].token].begin < 0;
      if (is_first) {
        step.actions |= ADD_TO_D_INITIAL;
      }
    }
    return step;
  };

  RunGradient run = {d_banks.at(stream) + column, d_banks.strides[1], d_initial, stream, column};
  for (int top = task.end - 1, bottom; top >= task.begin; top = bottom - 1) {
    bottom = max(top - 31, task.begin);
    if (any_hot) {
      if (const int groups = hot.consecutive(top / 32, -1, task.begin / 32)) {
        UNROLL_BY(4)
        for (int j = 0; j < groups; j++) {
          const HotSum<VEC> part =
              hot_sums[(i64(stream) * shape.groups() + top / 32 - j) * 32 + lane];
          UNROLL
          for (int c = 0; c < VEC; c++) {
            run.sum[c] += part.x[c];
          }
        }
        bottom = top + 1 - groups * 32;
        continue;
      }
      bottom = max(top / 32 * 32, task.begin);  // the next group may be hot
    }

    // Each lane works out one step for all.
    Step step = {};
    float own_scale = 0.f;  // of the step's dy or -dv
    if (top - lane >= bottom) {
      step = step_of(top - lane, own_scale);
    }
    __syncwarp();
    steps[lane] = step;
    __syncwarp();

    for (int first = 0; first <= top - bottom; first += BATCH) {
      using Reduce = ReduceScatter<BATCH * 2, 1>;
      float dots[BATCH * 2] = {};
      run.take_batch(steps + first, column < width, dots);
      Reduce::run(dots);
      const int j = first + Reduce::first() / 2;
      const int which = Reduce::first() % 2;
      const float gradient_scale = shfl(own_scale, j);
      const float scale = which ? 1.f : gradient_scale;
      // The only addition to this address in the launch, so the order is that of the slabs.
      if (lane % (16 / BATCH) == 0 && top - j >= bottom) {
        atomicAdd(start_dots + (top - j) * 2 + which, dots[0] * scale);
      }
    }
  }
}
