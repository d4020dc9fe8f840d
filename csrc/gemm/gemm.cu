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

struct Shared {
  Panel<ROWS> rows[STAGES];
  Panel<COLUMNS> columns[STAGES];
  Store store;
  Tile tiles[STAGES];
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
  template <int COUNT> void load_scales(float (&to)[COUNT], int step, int spacing) const {
    UNROLL for (int i = 0; i < COUNT; i += 32) {
      const int line = first + (i + lane_index()) * spacing;
      if (i + lane_index() < COUNT) copy_async<4>(to + i + lane_index(), scales.at(batch, line >> shift, step), line < end);
    }
  }
};

// Adds one step's product to `sums`, and gives its stage back.
template <class Release> void multiply(Sums& sums, Shared& shared, int group, int stage, Release release) {
  const float row_scales[2] = {shared.row_scales[stage][own_row(0)], shared.row_scales[stage][own_row(1)]};
  const unsigned rows = describe(shared.rows) + (stage * ROWS + group * 64) * 8, columns = describe(shared.columns) + stage * COLUMNS * 8;
  UNROLL for (int start = 0; start < COLUMNS; start += WIDTH) {
    float product[WIDTH / 2], scales[WIDTH / GRAIN];
    pin(product), wgmma_begin();
    UNROLL for (int k = 0; k < 4; k++) wgmma<e4m3, false>(product, rows + k * 2, columns + start * 8 + k * 2, k);
    wgmma_commit();
    const float* column_scales = shared.column_scales[stage] + start / GRAIN;
    if constexpr (GRAIN > 1) {
      UNROLL for (int i = 0; i < WIDTH / GRAIN; i++) scales[i] = column_scales[i];
    }
    wgmma_wait<0>(), pin(product);
    if (GRAIN > 1 && start + WIDTH == COLUMNS) release();
    UNROLL for (int j = 0; j < WIDTH / 8; j++) {
      const float2 pair = GRAIN == 1 ? *(const float2*)(column_scales + own_column(j)) : float2{scales[j * 8 / GRAIN], scales[j * 8 / GRAIN]};
      UNROLL for (int i = 0; i < 4; i++) {
        float& sum = sums[start / 8 + j][i / 2][i % 2];
        sum = fmaf(row_scales[SWAP && MODE != OUTER ? 0 : i / 2] * (i % 2 ? pair.y : pair.x), product[j * 4 + i], sum);
      }
    }
  }
  if (GRAIN == 1) release();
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
    if constexpr (SHIFT_REGISTERS) lower_registers<56>();
    if (warp > 4 * GROUPS) return;
    const Schedule schedule = {sizes, index};
    // The previous kernel may yet write the weights. L2 stays coherent, so they can go that far.
    if (MODE == DENSE && early_steps) schedule.for_each_tile([&](const Tile& tile) {
      for (int i = 0; i < tile.steps && early_steps; i++, early_steps--)
        if (is_elected()) prefetch_tile(b, {(tile.first_step + i) * 128, tile.weight + int(blockIdx.x % PAIR) * WEIGHTS / 2, 0});
      return early_steps;
    });
    wait_for_previous_kernel();

    // Every tile takes a stage, for its description, even with no steps.
    const auto send = [&](const Tile& tile) {
      const Side tokens = {a, a_scale, tile.a_batch(), tile.token, tile.token_end, 0};
      const Side weights = {b, b_scale, tile.b_batch(), tile.weight, sizes.N, MODE == OUTER ? 0 : 7};
      const Side &rows = SWAP ? weights : tokens, &columns = SWAP ? tokens : weights;
      NO_UNROLL for (int i = 0; i < max(tile.steps, 1); i++) {
        const int step = tile.first_step + i, stage = cursor.stage, own = blockIdx.x % PAIR * COLUMNS / 2;
        cursor.wait_until_empty();
        if (is_elected()) {
          if (i == 0) shared.tiles[stage] = tile;
          expect_bytes(cursor.full(), tile.steps > 0 ? (ROWS + COLUMNS) * 128 : 0);
          if (tile.steps > 0) {
            load_tile(&shared.rows[stage], rows.map, rows.corner(step), cursor.full());
            if (PAIR == 2 && (MODE != ROW_GROUPS || tile.same_weights))
              load_tile<true>(shared.columns[stage].at(own, 0), columns.map, columns.corner(step, own), cursor.full());
            else UNROLL for (int line = 0; line < COLUMNS; line += COLUMNS / PAIR)
              load_tile(shared.columns[stage].at(line, 0), columns.map, columns.corner(step, line), cursor.full());
          }
        }
        if (tile.steps > 0) rows.load_scales(shared.row_scales[stage], step, 1), columns.load_scales(shared.column_scales[stage], step, GRAIN);
        cursor.full().arrive_after_own_copies(), cursor.advance();
      }
      return true;
    };
    schedule.for_each_tile(send);
    send({0, 0, 0, 0, 0, -1});
    // The other block must be done with this one's barriers before it ends.
    if (PAIR == 2) for (int i = 0; i < STAGES; i++) cursor.wait_until_empty(), cursor.advance();
    wait_for_own_copies();
  } else {
    if constexpr (SHIFT_REGISTERS) raise_registers<224>();
    const auto release = [&] {
      if constexpr (PAIR == 1) return cursor.release();
      __syncwarp();
      if (lane_index() < 2) arrive_in_block(cursor.empty(), lane_index());
      cursor.advance();
    };
    wait_for_previous_kernel();
    for (int lap = 0;; lap ^= 1) {
      cursor.wait_until_full();
      Tile tile = shared.tiles[cursor.stage];
      tile.steps = from_lane(tile.steps, 0);  // tells the compiler that the loops are uniform
      if (tile.steps <= 0) release();
      if (tile.steps < 0) return shared.store.finish(lap);

      Sums sums;
      const auto for_each_sum = [&](auto visit) {
        UNROLL for (int j = 0; j < COLUMNS / 8; j++) UNROLL for (int i = 0; i < 4; i++) visit(sums[j][i / 2][i % 2], i / 2, own_column(j) + i % 2);
      };
      for_each_sum([&](float& sum, int, int) { sum = tile.fill; });
      if (MODE == DENSE && bias.data && blockIdx.x % SPLIT == 0)
        for_each_sum([&](float& sum, int half, int column) { sum = to_float(bias(min(tile.weight + (SWAP ? own_row(half) : column), sizes.N - 1))); });
      NO_UNROLL for (int i = 0; i < tile.steps; i++) {
        cursor.wait_until_full();
        multiply(sums, shared, warp / 4, cursor.stage, release);
      }
      if constexpr (MODE == ROW_GROUPS) {  // a row is padding, or in the group of the tile's first row, or bad
        const auto group_at = [&](int row) { return index(min(tile.token + row, sizes.M - 1)); };
        const Entry first = group_at(0), own[2] = {group_at(own_row(0)), group_at(own_row(1))};
        if (u64(first) >= sizes.G || own[0] != first || own[1] != first)
          for_each_sum([&](float& sum, int half, int) { sum = own[half] < 0 ? 0.f : own[half] != first || first >= sizes.G ? not_a_number() : sum; });
      }
      shared.store.store(sums, tile, out, sizes.N, lap);
    }
  }
}
