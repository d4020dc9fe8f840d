// Block-scaled FP8 products on Hopper: out = a b^T, summed in float32 after every step of 128.
//
// Blocks are persistent. One warp follows the schedule and fills a ring with operands, scales and
// the tiles' descriptions. Each of the GROUPS warpgroups owns 64 rows, and takes the columns in
// WAVES of WIDTH: while it scales one wave's product, the tensor cores work for the other group.
// Rows are tokens and columns weights. With SWAP it is the reverse, so few tokens pad only to 8.
// Bound by the tensor cores and L2 for many tokens, and by reading the weights for few.
//
// Macros: those of store.cuh; Bias; STAGES; SHARED_BYTES; THREADS; BLOCKS (for each SM).
#include "gemm/store.cuh"

// Neighbouring columns that share a scale.
constexpr int GRAIN = SWAP || MODE == OUTER ? 1 : at_most(WIDTH & -WIDTH, 128);
constexpr bool SHIFT_REGISTERS = THREADS == 384;
// Rows that several waves use are read from shared memory once: its bandwidth is what runs out first.
constexpr bool HOLD_ROWS = WAVES > 1 && RS;

struct Shared {
  Panel<ROWS> rows[STAGES];
  Panel<COLUMNS> columns[STAGES];
  Store store;
  struct { Tile tile, last; } notes[STAGES];  // with a tile's first step
  Ring<STAGES> ring;
  alignas(8) float row_scales[STAGES][ROWS], column_scales[STAGES][COLUMNS / GRAIN];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "gemm/tiles.py reckons this size");

// One operand's part in a tile.
struct Side {
  const TensorMap& map;
  const Strided<const float, 3>& scales;
  int batch, first, end, shift;  // 2^shift lines share a scale

  Corner corner(int step, int line = 0) const { return {step * 128, first + line, batch}; }
};

// A warp's copies of the scales of COUNT lines, `spacing` apart, one step after another.
template <int COUNT> struct ScaleCopier {
  const float* from[(COUNT + 31) / 32];
  i64 stride;

  ScaleCopier(const Side& side, int step, int spacing) : stride(side.scales.strides[2]) {
    UNROLL for (int i = 0; i < COUNT; i += 32)
      from[i / 32] = side.scales.at(side.batch, min(side.first + (i + lane_index()) * spacing, side.end - 1) >> side.shift, step);
  }
  void next(float* to) {
    UNROLL for (int i = 0; i < COUNT; i += 32) {
      if (i + lane_index() < COUNT) copy_async<4>(to + i + lane_index(), from[i / 32], true);
      from[i / 32] += stride;
    }
  }
};

using Held = unsigned[4][4];
inline void hold_rows(Held& held, Panel<ROWS>& rows) {
  if constexpr (HOLD_ROWS) UNROLL for (int k = 0; k < 4; k++)
    load_matrices<4, false>(held[k], rows.at(threadIdx.x / 32 * 16 + lane_index() % 16, k * 32 + lane_index() / 16 * 16));
}

// Adds one step's product to `sums`. `meanwhile(wave)` runs behind that wave's tensor-core work.
template <class Meanwhile, class Release>
void multiply(Sums& sums, Held& held, Shared& shared, int group, int stage, Meanwhile meanwhile, Release release) {
  // A lane's distinct scales of rows and of a wave's columns.
  constexpr int DOWN = SWAP && MODE != OUTER ? 1 : 2, ACROSS = GRAIN == 1 ? WIDTH / 4 : WIDTH / GRAIN;
  const unsigned rows = describe(shared.rows) + (stage * ROWS + group * 64) * 8, columns = describe(shared.columns) + stage * COLUMNS * 8;
  UNROLL for (int start = 0; start < COLUMNS; start += WIDTH) {
    float product[WIDTH / 2], scales[DOWN][ACROSS];
    pin(product), wgmma_begin();
    UNROLL for (int k = 0; k < 4; k++) {
#if WAVES > 1 && RS
      wgmma(product, held[k], columns + start * 8 + k * 2, k);
#else
      wgmma<e4m3>(product, rows + k * 2, columns + start * 8 + k * 2, k);
#endif
    }
    wgmma_commit();
    UNROLL for (int half = 0; half < DOWN; half++) UNROLL for (int i = 0; i < ACROSS; i++)
      scales[half][i] = shared.row_scales[stage][own_row(half)] * shared.column_scales[stage][start / GRAIN + (GRAIN == 1 ? own_column(i / 2) + i % 2 : i)];
    pin(scales), meanwhile(start / WIDTH);
    wgmma_wait<0>(), pin(product);
    if (start + WIDTH == COLUMNS) release();
    UNROLL for (int j = 0; j < WIDTH / 8; j++) UNROLL for (int i = 0; i < 4; i++) {
      float& sum = sums[start / 8 + j][i / 2][i % 2];
      sum = fmaf(scales[i / 2 % DOWN][GRAIN == 1 ? j * 2 + i % 2 : j * 8 / GRAIN], product[j * 4 + i], sum);
    }
  }
}

KERNEL(THREADS, BLOCKS)
gemm(Strided<Out, 2> out, TENSOR_MAP a, TENSOR_MAP b, Strided<const float, 3> a_scale, Strided<const float, 3> b_scale,
     Strided<const Bias, 1> bias, Strided<const Entry, 1> index, Sizes sizes, int early_steps) {
  Shared& shared = *(Shared*)aligned_shared;
  const int warp = from_lane(threadIdx.x / 32, 0);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.ring.init(33, 4 * GROUPS * PAIR), shared.store.init();
  if (threadIdx.x == 32 && sizes.K) prefetch_map(a), prefetch_map(b);
  __syncthreads();
  if constexpr (CLUSTER > 1) sync_cluster();
  Cursor<STAGES> cursor = {shared.ring};

  if (warp >= 4 * GROUPS) {
    if constexpr (SHIFT_REGISTERS) lower_registers<504 - 2 * REGS>();
    if (warp > 4 * GROUPS + 1) return;
    const bool for_scales = warp % 2;
    const Schedule schedule = {sizes, index};
    // The previous kernel may yet write the weights. L2 stays coherent, so they can go that far.
    if (MODE == DENSE && early_steps && !for_scales) schedule.for_each_tile([&](const Tile& tile) {
      for (int i = 0; i < tile.steps && early_steps; i++, early_steps--)
        if (is_elected()) prefetch_tile(b, {(tile.first_step + i) * 128, tile.weight + int(blockIdx.x % PAIR) * WEIGHTS / 2, 0});
      return early_steps;
    });
    wait_for_previous_kernel();

    // Every tile takes a stage, for its description, even with no steps.
    Tile last = {};
    const auto send = [&](const Tile& tile) {
      const Side tokens = {a, a_scale, tile.a_batch(), tile.token, tile.token_end, 0};
      const Side weights = {b, b_scale, tile.b_batch(), tile.weight, sizes.N, MODE == OUTER ? 0 : 7};
      const Side &rows = SWAP ? weights : tokens, &columns = SWAP ? tokens : weights;
      if (for_scales) {
        ScaleCopier<ROWS> of_rows(rows, tile.first_step, 1);
        ScaleCopier<COLUMNS / GRAIN> of_columns(columns, tile.first_step, GRAIN);
        NO_UNROLL for (int i = 0; i < max(tile.steps, 1); i++, cursor.advance()) {
          cursor.wait_until_empty();
          if (tile.steps > 0) of_rows.next(shared.row_scales[cursor.stage]), of_columns.next(shared.column_scales[cursor.stage]);
          cursor.full().arrive_after_own_copies();
        }
      } else NO_UNROLL for (int i = 0; i < max(tile.steps, 1); i++, cursor.advance()) {
        const int step = tile.first_step + i, stage = cursor.stage, own = blockIdx.x % PAIR * COLUMNS / 2;
        cursor.wait_until_empty();
        if (!is_elected()) continue;
        if (i == 0) shared.notes[stage] = {tile, last};
        expect_bytes(cursor.full(), tile.steps > 0 ? (ROWS + COLUMNS) * 128 : 0);
        if (tile.steps <= 0) continue;
        load_tile<false, SWAP && ONCE>(&shared.rows[stage], rows.map, rows.corner(step), cursor.full());
        if (PAIR == 2 && (MODE != ROW_GROUPS || tile.same_weights))
          load_tile<true, ONCE>(shared.columns[stage].at(own, 0), columns.map, columns.corner(step, own), cursor.full());
        else UNROLL for (int line = 0; line < COLUMNS; line += COLUMNS / PAIR)
          load_tile<false, !SWAP && ONCE>(shared.columns[stage].at(line, 0), columns.map, columns.corner(step, line), cursor.full());
      }
      return last = tile, true;
    };
    schedule.for_each_tile(send);
    send({0, 0, 0, 0, 0, -1});
    // The other block must be done with this one's barriers before it ends.
    if (PAIR == 2) for (int i = 0; i < STAGES; i++) cursor.wait_until_empty(), cursor.advance();
    wait_for_own_copies();
  } else {
    if constexpr (SHIFT_REGISTERS) raise_registers<REGS>();
    const auto release = [&] {
      if constexpr (PAIR == 1) return cursor.release();
      __syncwarp();
      if (lane_index() < 2) arrive_in_block(cursor.empty(), lane_index());
      cursor.advance();
    };
    const int group = warp / 4;
    wait_for_previous_kernel();

    Sums sums = {};
    int lap = -1;
    // Stores one wave of the last tile's sums, and starts those of this one.
    const auto turn_over = [&](int wave) {
      const Tile &tile = shared.notes[cursor.stage].tile, &last = shared.notes[cursor.stage].last;
      const auto for_each_sum = [&](auto visit) {
        UNROLL for (int j = 0; j < COLUMNS / 8; j++) UNROLL for (int i = 0; i < 4; i++) if (j / (WIDTH / 8) == wave)
          visit(sums[j][i / 2][i % 2], i / 2, own_column(j) + i % 2);
      };
      if constexpr (MODE == ROW_GROUPS) {  // a row is padding, or in the group of the tile's first row, or bad
        const auto group_at = [&](int row) { return index(min(last.token + row, sizes.M - 1)); };
        const Entry first = group_at(0), own[2] = {group_at(own_row(0)), group_at(own_row(1))};
        if (u64(first) >= sizes.G || own[0] != first || own[1] != first)
          for_each_sum([&](float& sum, int half, int) { sum = own[half] < 0 ? 0.f : own[half] != first || first >= sizes.G ? not_a_number() : sum; });
      }
      shared.store.store(sums, wave, last, out, sizes.N, lap);
      for_each_sum([&](float& sum, int, int) { sum = tile.fill; });
      if (BIASED && blockIdx.x % SPLIT == 0 && tile.steps >= 0)
        for_each_sum([&](float& sum, int half, int column) { sum = to_float(bias(min(tile.weight + (SWAP ? own_row(half) : column), sizes.N - 1))); });
    };
    for (int steps = 0; steps >= 0; lap++) {
      cursor.wait_until_full();
      steps = from_lane(shared.notes[cursor.stage].tile.steps, 0);  // tells the compiler that the loops are uniform
      if (steps <= 0) {
        UNROLL for (int wave = 0; wave < WAVES; wave++) turn_over(wave);
        shared.store.drain(0, 1), release();
      }
      Held held;
      if (RS == 2 && steps > 0) hold_rows(held, shared.rows[cursor.stage]);
      NO_UNROLL for (int i = 0; i < steps; i++) {
        if (RS != 2) cursor.wait_until_full(), hold_rows(held, shared.rows[cursor.stage]);
        const auto meanwhile = [&](int wave) {
          if (i == 0) turn_over(wave);
          if (wave + 1 == WAVES) shared.store.drain(i, steps);
        };
        multiply(sums, held, shared, group, cursor.stage, meanwhile, [&] {
          release();
          if (RS == 2) cursor.wait_until_full(), hold_rows(held, shared.rows[cursor.stage]);
        });
      }
    }
    shared.store.finish(lap);
  }
}
