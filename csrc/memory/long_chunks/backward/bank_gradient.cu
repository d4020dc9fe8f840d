// Takes the bank's gradient back through chunk n, for one slab of `width` columns:
//   d_bank[slot] = decay * d_bank[slot] + sum over the run of decay(0 -> t) * (q dy[t] - k dv[t])
// On the way, each entry's dy or -dv is multiplied with the slot's starting row, as is d_bank.
//
// A warp owns one task, and goes from its last entry to its first. Bound by GPU memory and L2,
// or where most entries are in hot groups, by latency.
//
// Macros: those of chunk.cuh; Bank, Operand (types); VEC (columns for a lane); PACKED (documents
// share the initial bank).
#include "memory/long_chunks/backward/sweep_inputs.cuh"

constexpr int BATCH = 8;  // steps whose gradients are loaded together
constexpr int BLOCKS_PER_SM = PACKED && VEC == 8 ? 4 : 5;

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
  Bank* d_row;              // the slot's gradient
  int slot;
  int actions;
  float weight, decay;
};

// This lane's columns of the run that the warp is in.
struct RunGradient {
  const Strided<float, 2>& d_initial;
  unsigned stream;
  int column;
  bool inside;
  float sum[VEC] = {};
  float start[VEC] = {};
  RowVector next_start, next_later;  // loaded one run ahead

  // For the run of the first step that `entering` flags, if there is one.
  void load_next(const Step* steps, unsigned entering) {
    if (entering) {
      const Step& step = steps[__ffs(entering) - 1];
      next_start.load_streaming(step.start_row + column, inside);
      next_later.load_streaming(step.d_row + column, step.actions & LOAD_D_BANK && inside);
    }
  }

  // Returns this lane's part of the starting row's product with the bank's gradient.
  float enter(const Step& step) {
    float dot = 0.f;
    UNROLL
    for (int c = 0; c < VEC; c++) {
      start[c] = next_start[c];
    }
    if (step.actions & LOAD_D_BANK) {
      UNROLL
      for (int c = 0; c < VEC; c++) {
        sum[c] = step.decay * next_later[c];
        dot += sum[c] * start[c];
      }
    }
    if (PACKED && step.actions & CLEAR_D_BANK && inside) {
      const float zeros[VEC] = {};
      RowVector::store(step.d_row + column, zeros);
    }
    return dot;
  }

  // Returns this lane's part of the starting row's product with the token's gradient.
  float add(float weight, const Vec<Operand, VEC>& gradient) {
    float dot = 0.f;
    UNROLL
    for (int c = 0; c < VEC; c++) {
      sum[c] += weight * gradient[c];
      dot += gradient[c] * start[c];
    }
    return dot;
  }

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

  void leave(const Step& step) {
    if (inside && (!PACKED || step.actions & STORE_D_BANK)) {
      RowVector::store(step.d_row + column, sum);
    } else if (inside) {
      add_to_d_initial(step.slot);
    }
    if (PACKED) {
      UNROLL
      for (int c = 0; c < VEC; c++) {
        sum[c] = 0.f;
      }
    }
  }

  // `entering` and `leaving` flag the steps at the ends of runs, from this batch on. `dots` gets
  // the two products of each step.
  void take_batch(const Step* steps, unsigned entering, unsigned leaving,
                  float (&dots)[BATCH * 2]) {
    Vec<Operand, VEC> gradients[BATCH];
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      gradients[j].load(steps[j].gradient + column, steps[j].gradient && inside);
    }
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      if (entering >> j & 1) {
        dots[j * 2 + 1] = enter(steps[j]);
        load_next(steps + j + 1, entering >> j >> 1);
      }
      dots[j * 2] = add(steps[j].weight, gradients[j]);
      if (leaving >> j & 1) {
        leave(steps[j]);
      }
    }
  }
};

// Works out the Steps of one task.
struct TaskSteps {
  const ChunkShape& shape;
  const StartRows& start_rows;
  const TokenGradients& gradients;
  const Strided<Bank, 2>& d_banks;
  unsigned stream;
  int n, width;
  Task task;
  const TokenInfo* tokens;  // these three are the chunk's own
  const SortedEntry* sorted;
  const BackwardEntry* entries;

  // For sorted entry i. `scale` gets that of its dy or -dv.
  Step at(int i, float& scale) const {
    const i64 chunk = i64(stream) * shape.N + n;
    const BackwardEntry entry = entries[i];
    const TokenInfo token = tokens[entry.token];
    const int slot = sorted[i].slot;
    const int version = start_rows.version_of(shape, chunk, token, slot);
    const float decay = entry.log_decay.decay();
    const bool passes_back = !PACKED || version >= 0;
    scale = gradients.scale(entry.is_read, chunk * shape.C + entry.token);
    const float weight = entry.weight * decay * scale;
    const Operand* gradient = gradients.row(stream, n, entry);
    Step step = {nullptr, gradient, d_banks.at(stream, slot), slot, 0, weight, decay};
    if (i + 1 == task.end || entries[i + 1].starts_run) {
      step.start_row = start_rows.row(shape, stream, token, slot, version);
      if (token.end > shape.C) {
        step.actions = passes_back ? LOAD_D_BANK : LOAD_D_BANK | CLEAR_D_BANK;
      }
      prefetch_rows(step);
    }
    if (entry.starts_run && passes_back) {
      step.actions |= STORE_D_BANK;
    } else if (entry.starts_run && is_first_new_document(i, slot)) {
      step.actions |= ADD_TO_D_INITIAL;
    }
    return step;
  }

  // The documents that begin in this chunk add one sum for the slot between them.
  bool is_first_new_document(int i, int slot) const {
    return i == task.begin || sorted[i - 1].slot != slot || tokens[entries[i - 1].token].begin < 0;
  }

  void prefetch_rows(const Step& step) const {
    UNROLL
    for (int c = 0; c < 32 * VEC; c += 128 / sizeof(Bank)) {
      if (c < width) {
        prefetch_to_l2(step.start_row + c);
        prefetch_to_l2(step.d_row + c);
      }
    }
  }
};

// `start_dots` gets two sums for each sorted entry. `group_sums` comes from
// reduce_hot_gradients.cu, and is null where chunks are too short to have hot groups.
KERNEL(128, BLOCKS_PER_SM)
bank_gradient(ChunkShape shape, int n, int width, SortedTables tables, StartRows start_rows,
              TokenGradients gradients, const HotSum<VEC>* group_sums, float* start_dots,
              Strided<Bank, 2> d_banks, Strided<float, 2> d_initial) {
  __shared__ Step steps_of_warp[WARPS_PER_BLOCK][32];
  Step* steps = steps_of_warp[threadIdx.x / 32];
  const int lane = lane_id();
  const int column = lane * VEC;
  const unsigned stream = global_warp_id() / shape.tasks();
  const i64 chunk = i64(stream) * shape.N + n;
  const i64 offset = chunk * shape.entries();
  const int task_index = global_warp_id() % shape.tasks();
  start_dots += offset * 2;
  prefetch_share(tables.entries + offset, TASK_ENTRIES, task_index);
  prefetch_share(tables.sorted + offset, TASK_ENTRIES, task_index);
  if (n > 0) {
    const int* versions = start_rows.latest_versions + (chunk - 1) * shape.S;
    prefetch_share(versions, shape.S / shape.tasks(), task_index);
  }
  pdl_wait_then_launch();
  const Task task(tables.task_starts, shape, chunk, task_index);
  const TaskSteps task_steps = {shape,
                                start_rows,
                                gradients,
                                d_banks,
                                stream,
                                n,
                                width,
                                task,
                                tables.tokens + chunk * shape.C,
                                tables.sorted + offset,
                                tables.entries + offset};
  const HotGroups hot(tables.hot_groups, shape, chunk);
  const bool any_hot = group_sums && hot.list.count();

  RunGradient run = {d_initial, stream, column, column < width};
  for (int top = task.end - 1, bottom; top >= task.begin; top = bottom - 1) {
    bottom = max(top - 31, task.begin);
    if (any_hot) {
      if (const int groups = hot.consecutive(top / 32, task.begin / 32)) {
        UNROLL_BY(4)
        for (int j = 0; j < groups; j++) {
          const HotSum<VEC> part =
              group_sums[(i64(stream) * shape.groups() + top / 32 - j) * 32 + lane];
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
      step = task_steps.at(top - lane, own_scale);
    }
    __syncwarp();
    steps[lane] = step;
    __syncwarp();
    const unsigned entering = ballot(step.start_row);
    const unsigned leaving = ballot(step.actions & (STORE_D_BANK | ADD_TO_D_INITIAL));

    run.load_next(steps, entering);
    for (int first = 0; first <= top - bottom; first += BATCH) {
      using Reduce = ReduceScatter<BATCH * 2, 1>;
      float dots[BATCH * 2] = {};
      run.take_batch(steps + first, entering >> first, leaving >> first, dots);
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
