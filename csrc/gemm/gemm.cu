// Block-scaled FP8 products on Hopper: out = a b^T, summed in float32 after every step of 128.
//
// Blocks are persistent. Two warps follow the schedule and fill a ring, one with operands and one
// with scales. Each of the GROUPS warpgroups owns 64 rows, and takes the columns in WAVES of WIDTH:
// while it scales one wave's product, the tensor cores work for the other group.
// Rows are tokens and columns weights. With SWAP it is the reverse, so few tokens pad only to 8.
// Bound by the bandwidth of shared memory for many tokens, and by reading the weights for few.
//
// Macros: those of store.cuh; BIASED, Bias; STAGES; SHARED_BYTES.
#include "gemm/store.cuh"

// Neighbouring columns that share a scale.
constexpr int GRAIN = SWAP || MODE == OUTER ? 1 : at_most(WIDTH & -WIDTH, 128);
// Scales of single columns are ordered so that a lane reads four of its own at once.
constexpr bool IN_FOURS = GRAIN == 1 && WIDTH > 8;
constexpr bool SHIFT_REGISTERS = GROUPS == 2 && COLUMNS + WIDTH > 192;

struct Shared {
  Panel<ROWS> rows[STAGES];
  Panel<COLUMNS> columns[STAGES];
  Store store;
  Tile tiles[STAGES];  // each comes with its first step
  Ring<STAGES> ring;
  alignas(16) float row_scales[STAGES][ROWS], column_scales[STAGES][COLUMNS / GRAIN];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "gemm/tiles.py reckons this size");

// One operand's part in a tile.
struct Side {
  const TensorMap& map;
  const Strided<const float, 3>& scales;
  int batch, first, end, shift;  // 2^shift lines share a scale
  bool once;

  Corner corner(int step, int line = 0) const { return {step * 128, first + line, batch}; }
};

// A warp's copies of the scales of COUNT lines, `spacing` apart, one step after another.
template <int COUNT> struct ScaleCopier {
  const float* from[(COUNT + 31) / 32];
  i64 stride;

  ScaleCopier(const Side& side, int step, int spacing, bool in_fours) : stride(side.scales.strides[2]) {
    const int lane = lane_index(),
        own = in_fours ? lane / 16 * 16 + lane / 2 % 2 * 8 + lane / 4 % 4 * 2 + lane % 2 : lane;
    UNROLL for (int i = 0; i < COUNT; i += 32)
      from[i / 32] = side.scales.at(side.batch, min(side.first + (i + own) * spacing, side.end - 1) >> side.shift,
          step);
  }
  void next(float* to) {
    UNROLL for (int i = 0; i < COUNT; i += 32) {
      if (i + lane_index() < COUNT) copy_async<4>(to + i + lane_index(), from[i / 32], true);
      from[i / 32] += stride;
    }
  }
};

// Adds one step's product to `sums`, and returns whether the next step has landed. Issuing a wgmma
// waits for the tensor cores, so each instruction after a wave's last one lengthens the loop. Other
// work goes between them.
template <class Release>
bool multiply(Sums& sums, Shared& shared, unsigned rows, unsigned columns, Cursor<STAGES> cursor, Release release) {
  // A lane's distinct scales of rows and of a wave's columns, and how many of the latter it has
  // registers to read before the product is done.
  constexpr int DOWN = SWAP && MODE != OUTER ? 1 : 2, ACROSS = GRAIN == 1 ? WIDTH / 4 : WIDTH / GRAIN;
  constexpr int EARLY = ACROSS <= 32 ? ACROSS : 12;
  constexpr int READ_AFTER = WIDTH <= 128 ? 0 : EARLY == ACROSS ? 1 : 3;  // this wgmma, as measured best
  const int stage = cursor.stage;
  float row_scales[DOWN];
  bool landed;
  UNROLL for (int start = 0; start < COLUMNS; start += WIDTH) {
    float product[WIDTH / 2], scales[DOWN][ACROSS];
    const auto read_scales = [&](bool early) {
      UNROLL for (int i = 0; i < ACROSS; i++) if (early == (i < EARLY))
        scales[0][i] = shared.column_scales[stage][start / GRAIN + (IN_FOURS ? i / 4 * 16 + lane_index() % 4 * 4 + i % 4
                                                                    : GRAIN == 1 ? own_column(0) + i : i)];
    };
    const auto join_scales = [&] {
      UNROLL for (int half = DOWN - 1; half >= 0; half--) UNROLL for (int i = 0; i < ACROSS; i++)
        scales[half][i] = scales[0][i] * row_scales[half];
    };
    pin(product), wgmma_begin();
    UNROLL for (int k = 0; k < 4; k++) {
      // A is the tokens and B the weights, or the reverse with SWAP.
      wgmma<e4m3>(product, rows + stage * ROWS * 8 + k * 2, columns + (stage * COLUMNS + start) * 8 + k * 2, k);
      if (k != READ_AFTER) continue;
      if (start == 0) UNROLL for (int half = 0; half < DOWN; half++)
        row_scales[half] = shared.row_scales[stage][own_row(half)];
      read_scales(true);
      if (start + WIDTH == COLUMNS) cursor.advance(), landed = cursor.full().has_passed(cursor.lap);
    }
    wgmma_commit();
    if (EARLY == ACROSS) join_scales(), pin(scales);
    wgmma_wait<0>(), pin(product);
    read_scales(false);
    if (EARLY == ACROSS && start + WIDTH == COLUMNS) release();
    if (EARLY < ACROSS) join_scales();
    UNROLL for (int j = 0; j < WIDTH / 8; j++) UNROLL for (int i = 0; i < 4; i++) {
      float& sum = sums[start / 8 + j][i / 2][i % 2];
      sum = fmaf(scales[i / 2 % DOWN][GRAIN == 1 ? j * 2 + i % 2 : j * 8 / GRAIN], product[j * 4 + i], sum);
    }
  }
  if (EARLY < ACROSS) release();
  return landed;
}

KERNEL(160 * GROUPS + 64, 1)
gemm(Strided<Out, 2> out, TENSOR_MAP a, TENSOR_MAP b, Strided<const float, 3> a_scale, Strided<const float, 3> b_scale,
     Strided<const Bias, 1> bias, Strided<const Entry, 1> index, Sizes sizes, int early_steps, int weights_once) {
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
    if (warp > 4 * GROUPS + 1) return shared.store.send(warp - 4 * GROUPS - 2, out, sizes.N);
    const bool for_scales = warp % 2;
    const Schedule schedule = {sizes, index};
    // The previous kernel may yet write the weights. L2 stays coherent, so they can go that far.
    if (MODE == DENSE && early_steps && !for_scales) schedule.for_each_tile([&](const Tile& tile) {
      for (int i = 0; i < tile.steps && early_steps; i++, early_steps--)
        if (is_elected()) prefetch_tile(b,
            {(tile.first_step + i) * 128, tile.weight + int(blockIdx.x % PAIR) * WEIGHTS / 2, 0});
      return early_steps;
    });
    wait_for_previous_kernel();

    // Every tile takes a stage, for its description, even with no steps.
    const auto send = [&](const Tile& tile) {
      const Side tokens = {a, a_scale, tile.a_batch(), tile.token, tile.token_end, 0};
      const Side weights =
          {b, b_scale, tile.b_batch(), tile.weight, sizes.N, MODE == OUTER ? 0 : 7, bool(weights_once)};
      const Side &rows = SWAP ? weights : tokens, &columns = SWAP ? tokens : weights;
      if (for_scales) {
        ScaleCopier<ROWS> of_rows(rows, tile.first_step, 1, false);
        ScaleCopier<COLUMNS / GRAIN> of_columns(columns, tile.first_step, GRAIN, IN_FOURS);
        NO_UNROLL for (int i = 0; i < max(tile.steps, 1); i++, cursor.advance()) {
          cursor.wait_until_empty();
          if (tile.steps > 0)
            of_rows.next(shared.row_scales[cursor.stage]), of_columns.next(shared.column_scales[cursor.stage]);
          cursor.full().arrive_after_own_copies();
        }
      } else NO_UNROLL for (int i = 0; i < max(tile.steps, 1); i++, cursor.advance()) {
        const int step = tile.first_step + i, stage = cursor.stage, own = blockIdx.x % PAIR * COLUMNS / 2;
        cursor.wait_until_empty();
        if (!is_elected()) continue;
        if (i == 0) shared.tiles[stage] = tile;
        expect_bytes(cursor.full(), tile.steps > 0 ? (ROWS + COLUMNS) * 128 : 0);
        if (tile.steps <= 0) continue;
        load_tile(&shared.rows[stage], rows.map, rows.corner(step), cursor.full(), rows.once);
        if (PAIR == 2 && (MODE != ROW_GROUPS || tile.same_weights))
          load_tile<true>(shared.columns[stage].at(own, 0), columns.map, columns.corner(step, own), cursor.full(),
              columns.once);
        else UNROLL for (int line = 0; line < COLUMNS; line += COLUMNS / PAIR)
          load_tile(shared.columns[stage].at(line, 0), columns.map, columns.corner(step, line), cursor.full(),
              columns.once);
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
    const unsigned rows = describe(shared.rows) + warp / 4 * 64 * 8, columns = describe(shared.columns);
    // Through a shuffle, the compiler knows that the loops are uniform.
    const auto next_steps = [&] { return cursor.wait_until_full(), from_lane(shared.tiles[cursor.stage].steps, 0); };
    wait_for_previous_kernel();
    int lap = 0;
    for (int steps = next_steps(); steps >= 0; steps = next_steps(), lap ^= 1) {
      const Tile tile = shared.tiles[cursor.stage];
      Sums sums;
      const auto for_each_sum = [&](auto visit) {
        UNROLL for (int j = 0; j < COLUMNS / 8; j++) UNROLL for (int i = 0; i < 4; i++)
          visit(sums[j][i / 2][i % 2], i / 2, own_column(j) + i % 2);
      };
      for_each_sum([&](float& sum, int, int) { sum = MODE == DENSE ? 0.f : tile.fill; });
      if (BIASED && blockIdx.x % SPLIT == 0)
        for_each_sum([&](float& sum, int half, int column) {
          sum = to_float(bias(min(tile.weight + (SWAP ? own_row(half) : column), sizes.N - 1)));
        });
      if (steps == 0) release();
      bool landed = true;
      NO_UNROLL for (int i = 0; i < steps; i++) {
        if (!landed) cursor.wait_until_full();
        landed = multiply(sums, shared, rows, columns, cursor, release);
      }
      if constexpr (MODE == ROW_GROUPS) {  // a row is padding, or in the group of the tile's first row, or bad
        const auto group_at = [&](int row) { return index(min(tile.token + row, sizes.M - 1)); };
        const Entry first = group_at(0), own[2] = {group_at(own_row(0)), group_at(own_row(1))};
        if (u64(first) >= sizes.G || own[0] != first || own[1] != first)
          for_each_sum([&](float& sum, int half, int) {
            sum = own[half] < 0 ? 0.f : own[half] != first || first >= sizes.G ? not_a_number() : sum;
          });
      }
      shared.store.store(sums, tile, out, sizes.N, lap);
    }
    shared.store.finish(shared.tiles[cursor.stage], lap), release();
  }
}
