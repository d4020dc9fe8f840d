// All three block-sparse products, in the tiles of tile.cuh. Blocks are persistent and take tiles
// from a counter, long ones first. One warpgroup gathers steps into a ring, and two multiply.
// Bound by L2 at low densities, and by the tensor cores' reads of shared memory at high ones.
//
// Operands are [term, z, head or block, line, k]. With TERMS of 3 they are float32 values cut into
// three bfloat16, whose six largest products are summed.
// Macros: those of tile.cuh and store.cuh; TERMS; STAGES; SHARED_BYTES.
#include "blocksparse/store.cuh"

constexpr int PASSES = TERMS == 3 ? 6 : 1;
// Whether a step's products may still run during the next. That leaves one stage fewer for loads.
constexpr bool LAGS = WGMMA && BLOCK < 64;

struct Shared {
  Stage stages[STAGES];
  Staging staging[2];
  Ring<STAGES> ring;
  Note notes[STAGES];
  int next[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "blocksparse/launch.py reckons this size");

// Copies this thread's pieces of an operand's panels. of_line and of_k give the operand's coordinates
// for the panels', and of_both where the piece's matrix starts. Zeros stand in past `lines` and `depth`.
template <bool BY_K, int COUNT, class OfLine, class OfK, class OfBoth>
void copy_panels(Panel<64> (&panels)[COUNT], const Strided<const Value, 5>& x, OfLine of_line, unsigned lines,
    OfK of_k, unsigned depth, OfBoth of_both) {
  constexpr int LINES = BY_K ? COUNT * 4 : COUNT, KS = BY_K ? 1 : 4;
  const int piece = threadIdx.x % 8 * 8, row = threadIdx.x % 128 / 8;
  const unsigned stride = x.strides[BY_K ? 3 : 4] * 2;
  const auto own_k = [&](int j) { return BY_K ? piece : j * 16 + row; };
  unsigned char* first = panels[0].at(row, piece * 2);
  unsigned ks[KS];
  UNROLL for (int j = 0; j < KS; j++) ks[j] = of_k(own_k(j));
  UNROLL for (int i = 0; i < LINES; i++) {
    const int own_line = BY_K ? i * 16 + row : i * 64 + piece;
    const unsigned line = of_line(own_line);
    UNROLL for (int j = 0; j < KS; j++) {
      bool wanted = line < lines & ks[j] < depth;
      const char* from = (const char*)(of_both(own_line, own_k(j), wanted) + (BY_K ? ks[j] : line)) + u64(BY_K ? line
          : ks[j]) * stride;
      copy_async<16>(first + (i * KS + j) * 16 * 128, from, wanted);
    }
  }
}

inline void gather(Shared& shared, Cursor<STAGES>& cursor, const Strided<const Value, 5>& wide,
    const Strided<const Value, 5>& strip,
                   const Entry* entries, const Sizes& sizes, Note note) {
  const Task task = note.task;
  const int lane = lane_index();
  // Each lane looks up one column and one block, a step ahead.
  int next_column, next_block;
  const auto look_up = [&](int step) {
    const int first = task.begin + step * 64 / BLOCK, own = first + (SAMPLED ? lane / 2 * 64 / BLOCK : lane / STACKED);
    next_column = first + lane < task.end &&
        lane < (SAMPLED ? WIDE : at_least(BLOCK, 64)) / BLOCK ? entries[first + lane].column : -1;
    const bool exists = own < task.end && (SAMPLED ? lane < WIDE / 32 : lane < at_least(64 / BLOCK, 1) * STACKED);
    next_block = !exists ? -1 : SAMPLED && BLOCK != 64 ? 0 : entries[own].blocks[lane % STACKED];
  };
  const int steps = SAMPLED ? (sizes.dense + 63) / 64 : ((task.end - task.begin) * i64(BLOCK) + 63) / 64;
  note.steps = steps * PASSES;
  NO_UNROLL for (int pass = 0; pass < (steps ? PASSES : 1); pass++) {
    const int wide_term = TERMS == 3 ? 0x001012 >> pass * 4 & 3 : 0,
        strip_term = TERMS == 3 ? 0x010210 >> pass * 4 & 3 : 0;
    const Value *wide_start = wide.at(wide_term, note.z, task.head),
        *strip_start = strip.at(strip_term, note.z, SAMPLED ? task.head : 0);
    look_up(0);
    NO_UNROLL for (int step = 0; step < max(steps, 1); step++, cursor.advance()) {
      const bool bad_column = next_column < -1 || next_column >= sizes.columns / BLOCK,
          bad_block = next_block >= sizes.blocks;
      const int column = (bad_column ? -1 : next_column) * BLOCK, block = bad_block ? -1 : next_block;
      note.mask = ballot(block >= 0), note.bad |= ballot(bad_column || bad_block) != 0;
      if (!SAMPLED) look_up(step + 1);
      cursor.wait_until_empty();
      Stage& stage = shared.stages[cursor.stage];
      const auto from = [](int first) { return [=](unsigned i) { return first + i; }; };
      const auto in = [](const Value* matrix) { return [=](int, int, bool&) { return matrix; }; };
      const unsigned skipped = SAMPLED ? 0 : step * 64 % BLOCK;
      const auto of_entry = [&](unsigned i) { return from_lane(column, i / BLOCK) + skipped + i % BLOCK; };
      if constexpr (SAMPLED) {
        copy_panels<WIDE_BY_K>(stage.wide, wide, of_entry, sizes.columns, from(step * 64), sizes.dense, in(wide_start));
        copy_panels<STRIP_BY_K>(stage.strip, strip, from(task.strip * STRIP), sizes.lines, from(step * 64),
            sizes.dense, in(strip_start));
      } else {
        copy_panels<WIDE_BY_K>(stage.wide, wide, from(note.first), sizes.dense, of_entry, sizes.columns,
            in(wide_start));
        const Value* own = strip_start + block * strip.strides[2];
        copy_panels<STRIP_BY_K>(stage.strip, strip, [](unsigned line) { return line % BLOCK; }, ~0u,
            [&](unsigned k) { return skipped + k % BLOCK; }, ~0u,
                                [&](unsigned line, unsigned k, bool& wanted) {
          const int lane = k / BLOCK * STACKED + line / BLOCK;
          return wanted = note.mask >> lane & 1, from_lane(own, lane);
        });
      }
      if (threadIdx.x == 256) shared.notes[cursor.stage] = note, cursor.full().arrive();
      cursor.full().arrive_after_own_copies();
    }
  }
}

KERNEL(384, 1)
matmul(Strided<Out, 4> out, Strided<float, 4> parts, Strided<const Value, 5> wide, Strided<const Value, 5> strip,
       const Task* tasks, const Entry* entries, int* taken, Sizes sizes) {
  Shared& shared = *(Shared*)aligned_shared;
  if (threadIdx.x == 0) shared.ring.init(129, 8);
  __syncthreads();
  const int group = warpgroup_index();
  Cursor<STAGES> cursor = {shared.ring};
  let_next_kernel_start(), wait_for_previous_kernel();

  if (group == 2) {
    if constexpr (WGMMA) lower_registers<104>();
    for (int item = blockIdx.x, lap = 0; item < sizes.Z * sizes.width * sizes.tasks; lap ^= 1) {
      Note note = {tasks[item % sizes.tasks], item / sizes.tasks / sizes.width,
          item / sizes.tasks % sizes.width * WIDE};
      Task& task = note.task;
      const bool placed = unsigned(task.head) < sizes.H && unsigned(task.strip) < (sizes.lines + STRIP - 1) / STRIP &&
          task.slot < sizes.slots;
      note.bad = task.begin < 0 || task.end < task.begin || task.end > sizes.entries;
      if (note.bad) task.begin = task.end = 0;
      if (SAMPLED) task.begin += note.first / BLOCK;
      if (placed && !(SAMPLED && task.begin >= task.end)) gather(shared, cursor, wide, strip, entries, sizes, note);
      if (!taken) {
        item += gridDim.x;
        continue;
      }
      if (threadIdx.x == 256) shared.next[lap] = gridDim.x + atomicAdd(taken, 1);
      sync_warpgroups();
      item = from_lane(shared.next[lap], 0);
    }
    cursor.wait_until_empty();
    if (threadIdx.x == 256) shared.notes[cursor.stage].steps = -1, cursor.full().arrive();
    cursor.full().arrive_after_own_copies(), wait_for_own_copies();
  } else {
    if constexpr (WGMMA) raise_registers<200>();
    Cursor<STAGES> done = cursor;
    const auto next_steps = [&] { return cursor.wait_until_full(), from_lane(shared.notes[cursor.stage].steps, 0); };
    for (int steps = next_steps(); steps >= 0; steps = next_steps()) {
      const int block = SAMPLED ? sampled_block(shared.notes[cursor.stage].task, entries) : 0;
      Sums sums = {};
      if constexpr (WGMMA) pin(sums);
      NO_UNROLL for (int i = 0; i < steps; i++, cursor.advance()) {
        cursor.wait_until_full();
        if constexpr (WGMMA) fence_async_proxy();
        // A is the wide side, and B the strip.
        multiply(sums, shared.stages[cursor.stage], group, from_lane(shared.notes[cursor.stage].mask, 0));
        if constexpr (WGMMA) wgmma_wait<LAGS>();
        if (LAGS ? i > 0 : i + 1 < steps) done.release();
      }
      if (!steps) cursor.advance();
      const Note note = shared.notes[done.stage];
      if constexpr (WGMMA) wgmma_wait<0>(), pin(sums);
      done.release();
      if (SAMPLED || note.task.slot < 0)
        store(out, note.task.head, note.task.strip * STRIP, sums, shared.staging[group], group, note, block, sizes);
      else store(parts, note.task.slot, 0, sums, shared.staging[group], group, note, block, sizes);
    }
  }
}

// Adds up the parts of each strip that was cut up, in order. In `joins`, `begin` and `end` are slots.
KERNEL(128)
join(Strided<Out, 4> out, Strided<const float, 4> parts, const Task* joins, int count, Sizes sizes) {
  const unsigned width = (sizes.dense - 1) / 128 + 1, tile = blockIdx.x / 128 / width, z = tile / count,
      row = blockIdx.x % 128;
  const int line = OUT_BY_WIDE ? row : threadIdx.x,
      wide = blockIdx.x / 128 % width * 128 + (OUT_BY_WIDE ? threadIdx.x : row);
  let_next_kernel_start(), wait_for_previous_kernel();
  const Task task = joins[tile % count];
  if (wide >= sizes.dense || unsigned(task.head) >= sizes.H || u64(task.strip * i64(STRIP) + line) >= sizes.lines)
    return;
  float sum = 0.f;
  if (task.begin < 0 || task.end > sizes.slots) sum = not_a_number();
  else _Pragma("unroll 8") for (int slot = task.begin; slot < task.end; slot++) sum += parts(z, slot, line, wide);
  assign(out(z, task.head, task.strip * STRIP + line, wide), sum);
}

// Unlike a memset, this lets `matmul` start early.
KERNEL(32)
clear(int* taken) {
  let_next_kernel_start(), wait_for_previous_kernel();
  if (threadIdx.x == 0) *taken = 0;
}
