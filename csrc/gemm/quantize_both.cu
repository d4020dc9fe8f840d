// Quantises a matrix to e4m3 twice, from one read: with a scale for each 128 values of a row, and
// transposed, with one for each 128 values of a column. A weight gradient takes the second form.
// A block owns 128 x 128 values and a thread 8 x 8. Bound by GPU memory, but only just: between
// FP8 products the clock is low, so each scale is worked out once, and each sigmoid.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                      // of the input
  using Offset = PLANNED;                     // of `offsets`
  using Second = PLANNED;                     // of `second`
  using Third = PLANNED;                      // of `third`
  static constexpr int ACTIVATION = PLANNED;  // an Activation, applied to what it reads
};

#include "gemm/activation.cuh"
#include "gemm/scaling.cuh"

constexpr int THREADS = 256;
constexpr int TILE = SCALE_BLOCK;
constexpr int PATCHES = TILE / 8;  // along a side of a tile

// SwiGLU's backward gives two tiles from one read: of gate's gradient, and of up's.
constexpr int RESULTS = Config::ACTIVATION == SWIGLU_BACKWARD ? 2 : 1;

// What their patches leave registers for.
constexpr int BLOCKS_PER_SM = RESULTS == 1 ? 3 : sizeof(Config::Value) == 2 ? 2 : 1;

// The rows that become one block of 128 columns in the transpose, whose rest is zeros.
struct RowRange {
  int begin, end;
};

// A thread's 8 x 8 values, by rows, and where they start in the tile.
using Patch = Eight<Config::Value>[8];
inline int patch_top() { return threadIdx.x / PATCHES * 8; }
inline int patch_left() { return threadIdx.x % PATCHES * 8; }

// Where a tile starts in its matrix, and how much of it lies inside. Either count may pass TILE.
struct Extent {
  int top, left;
  int rows, columns;

  bool has_patch_row(int r) const { return patch_top() + r < rows && patch_left() < columns; }
};

struct Source {
  const Strided<const Config::Value, 1>& x;
  const Strided<const Config::Second, 1>& second;
  const Strided<const Config::Third, 1>& third;

  void load(Patch (&patches)[RESULTS], const Extent& tile) const {
    constexpr int BATCH = Config::ACTIVATION == IDENTITY ? 8 : 4 / RESULTS;  // rows in flight
    const int top = tile.top + patch_top();
    const int left = tile.left + patch_left();
    UNROLL
    for (int first = 0; first < 8; first += BATCH) {
      Eight<Config::Value> givens[BATCH];
      Eight<Config::Second> seconds[BATCH];
      Eight<Config::Third> thirds[BATCH];
      float row_factors[BATCH];
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        const int r = first + i;
        const bool inside = tile.has_patch_row(r);
        givens[i].load(x.at(top) + left + r * x.strides[0], inside);
        if constexpr (Config::ACTIVATION != IDENTITY) {
          seconds[i].load(second.at(top) + left + r * second.strides[0], inside);
        }
        if constexpr (Config::ACTIVATION == SWIGLU_BACKWARD) {
          thirds[i].load(third.at(top) + left + r * third.strides[0], inside);
        }
        row_factors[i] = Config::ACTIVATION == SCALED && inside ? to_float(third(top + r)) : 0.f;
      }
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        activate(patches, first + i, givens[i], seconds[i], thirds[i], row_factors[i]);
      }
    }
  }

  static void activate(Patch (&patches)[RESULTS], int r, const Eight<Config::Value>& given,
                       const Eight<Config::Second>& second, const Eight<Config::Third>& third,
                       float row_factor) {
    if constexpr (Config::ACTIVATION == IDENTITY) {
      patches[0][r] = given;
      return;
    }
    float values[8], of_up[8];
    UNROLL
    for (int c = 0; c < 8; c++) {
      if constexpr (Config::ACTIVATION == SWIGLU_BACKWARD) {
        values[c] = given[c] * third[c] * silu_derivative(second[c]);
        of_up[c] = swiglu(second[c], given[c]);
      } else {
        values[c] = Config::ACTIVATION == SCALED ? given[c] * row_factor * second[c]
                                                 : swiglu(given[c], second[c]);
      }
    }
    patches[0][r].set(values);
    if constexpr (Config::ACTIVATION == SWIGLU_BACKWARD) {
      patches[RESULTS - 1][r].set(of_up);
    }
  }
};

struct alignas(8) Divisor {
  float scale, reciprocal;

  float into(float x) const { return divide(x, scale, reciprocal); }
};

// A line is one of the tile's rows, or from TILE on one of its columns.
struct SharedStorage {
  alignas(16) float amax_of_patch[PATCHES][2 * TILE + 4];  // padded against bank conflicts
  alignas(16) Divisor of_line[2 * TILE];
  // Eight bytes from each thread. The pieces of a row are permuted against bank conflicts.
  u64 transposed[TILE][PATCHES];
};

// Each thread finds the scale of one line, and returns it.
inline float find_scales(SharedStorage& shared, const Patch& patch) {
  Eight<Config::Value> of_column = patch[0];
  UNROLL
  for (int r = 1; r < 8; r++) {
    of_column.keep_larger_magnitudes(patch[r]);
  }
  UNROLL
  for (int i = 0; i < 8; i++) {
    shared.amax_of_patch[patch_left() / 8][patch_top() + i] = patch[i].largest_in_magnitude();
    shared.amax_of_patch[patch_top() / 8][TILE + patch_left() + i] = of_column[i];
  }
  __syncthreads();
  float amax = 0.f;
  UNROLL
  for (int i = 0; i < PATCHES; i++) {
    amax = max_keeping_nan(amax, fabsf(shared.amax_of_patch[i][threadIdx.x]));
  }
  const float scale = ScaleRule().scale_for(amax);
  shared.of_line[threadIdx.x] = {scale, 1.f / scale};
  __syncthreads();
  return scale;
}

// One of the two forms, which may be absent.
struct Quantized {
  const Strided<e4m3, 1>& data;
  const Strided<float, 2>& scales;

  void store_scale(const Extent& tile, int row, float scale) const {
    if (data.data && row < tile.rows) {
      scales(tile.top + row, tile.left / TILE) = scale;
    }
  }
};

// Stores the first form, and lays out the second in shared memory.
inline void quantize_patch(SharedStorage& shared, const Patch& patch, const Quantized& out,
                           const Extent& tile) {
  Divisor of_column[8];
  UNROLL
  for (int c = 0; c < 8; c++) {
    of_column[c] = shared.of_line[TILE + patch_left() + c];
  }
  u64 column_bytes[8] = {};
  e4m3* to = out.data.at(tile.top + patch_top()) + tile.left + patch_left();
  UNROLL
  for (int top = 0; top < 8; top += 2) {
    UNROLL
    for (int r = top; r < top + 2; r++, to += out.data.strides[0]) {
      const Divisor of_row = shared.of_line[patch_top() + r];
      float values[8];
      UNROLL
      for (int c = 0; c < 8; c++) {
        values[c] = of_row.into(patch[r][c]);
      }
      if (out.data.data && tile.has_patch_row(r)) {
        store_e4m3<8>(to, values);
      }
    }
    UNROLL
    for (int c = 0; c < 8; c++) {
      const float upper = of_column[c].into(patch[top][c]);
      const float lower = of_column[c].into(patch[top + 1][c]);
      column_bytes[c] |= u64(round_to_e4m3_pair(upper, lower)) << 8 * top;
    }
  }
  UNROLL
  for (int c = 0; c < 8; c++) {
    shared.transposed[patch_left() + c][(patch_top() ^ patch_left()) / 8] = column_bytes[c];
  }
  __syncthreads();
}

// `tile` is where it lies in the transpose.
inline void store_transposed(const SharedStorage& shared, const Quantized& out,
                             const Extent& tile) {
  e4m3* to = out.data.at(tile.top + patch_top()) + tile.left + patch_left();
  UNROLL
  for (int r = 0; r < 8; r++, to += out.data.strides[0]) {
    if (tile.has_patch_row(r)) {
      *(u64*)to = shared.transposed[patch_top() + r][(patch_top() ^ patch_left()) / 8];
    }
  }
}

// `ranges` is absent without groups. `data` may be absent too. `columns` is the width of `x`, and
// the rows of `transposed_data` have `padded_rows` values.
KERNEL(THREADS, BLOCKS_PER_SM)
quantize_both(Strided<const Config::Value, 1> x, Strided<const Config::Second, 1> second,
              Strided<const Config::Third, 1> third, const RowRange* ranges, Strided<e4m3, 1> data,
              Strided<float, 2> scales, Strided<e4m3, 1> transposed_data,
              Strided<float, 2> transposed_scales, int rows, int columns, int padded_rows) {
  __shared__ SharedStorage shared;
  const unsigned across = ceil_div(columns, TILE);
  const int tile_row = blockIdx.x / across;
  const int left = blockIdx.x % across * TILE;
  pdl_launch_dependents();
  pdl_wait();

  const RowRange range = ranges ? ranges[tile_row] : RowRange{tile_row * TILE, rows};
  Extent tile = {range.begin, left, range.end - range.begin, columns - left};
  const Quantized by_rows = {data, scales}, by_columns = {transposed_data, transposed_scales};
  Patch patches[RESULTS];
  Source{x, second, third}.load(patches, tile);
  UNROLL
  for (int i = 0; i < RESULTS; i++, tile.left += columns) {
    const Extent turned = {tile.left, tile_row * TILE, tile.columns, padded_rows - tile_row * TILE};
    const float own_scale = find_scales(shared, patches[i]);
    if (threadIdx.x < TILE) {
      by_rows.store_scale(tile, threadIdx.x, own_scale);
    } else {
      by_columns.store_scale(turned, threadIdx.x - TILE, own_scale);
    }
    quantize_patch(shared, patches[i], by_rows, tile);
    store_transposed(shared, by_columns, turned);
  }
}

// Starts each group of rows on a block of its own in the transpose. It fills `ranges` for `tiles`
// blocks, and gives each group's end there, or -1 for all if the offsets are bad.
// One warp does it all. Bound by latency.
KERNEL(32)
align_groups(Strided<const Config::Offset, 1> offsets, int groups, int rows, int tiles,
             RowRange* ranges, int* aligned_ends) {
  const int lane = lane_id();
  pdl_launch_dependents();
  pdl_wait();
  bool bad = false;
  for (int g = lane; g < groups; g += 32) {
    bad |= offsets(g) < (g ? offsets(g - 1) : 0) || offsets(g) > rows;
  }
  bad = ballot(bad);

  int counted = 0;
  for (int first = 0; first < groups; first += 32) {
    const int g = first + lane;
    const int begin = bad || g >= groups || g == 0 ? 0 : offsets(g - 1);
    const int end = bad || g >= groups ? 0 : offsets(g);
    const int end_tile = inclusive_scan(ceil_div(end - begin, TILE), counted);
    if (g < groups) {
      aligned_ends[g] = bad ? -1 : end_tile * TILE;
    }
    for (unsigned left = ballot(end > begin); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const RowRange whole = {shfl(begin, owner), shfl(end, owner)};
      const int count = ceil_div(whole.end - whole.begin, TILE);
      RowRange* own = ranges + shfl(end_tile, owner) - count;
      for (int i = lane; i < count; i += 32) {
        own[i] = {whole.begin + i * TILE, whole.end};
      }
    }
  }
  for (int tile = counted + lane; tile < tiles; tile += 32) {
    ranges[tile] = {0, 0};
  }
}
