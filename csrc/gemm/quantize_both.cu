// Quantises a matrix to e4m3 twice, from one read: with a scale for each 128 values of a row, and
// transposed, with one for each 128 values of a column. A weight gradient takes the second form.
// A block owns 128 x 128 values and a thread 8 x 8. Bound by GPU memory.
//
// Macros: ACTIVATION; Value (the type given), Second, Third; Offset (the type of `offsets`).
#include "gemm/activation.cuh"
#include "gemm/scaling.cuh"

constexpr int THREADS = 256;
constexpr int TILE = SCALE_BLOCK;

// The rows that become one block of 128 columns in the transpose, whose rest is zeros.
struct RowRange {
  int begin, end;
};

// A thread's 8 x 8 values.
struct Patch {
  Eight<Value> rows[8];

  // `columns` is the width of `x`. With SWIGLU_BACKWARD the result has twice that.
  void load(const Strided<const Value, 1>& x, const Strided<const Second, 1>& second,
            const Strided<const Third, 1>& third, int top, int end, int left, int columns,
            bool is_up) {
    constexpr int BATCH = ACTIVATION == IDENTITY ? 8 : 4;  // rows in flight
    UNROLL
    for (int first = 0; first < 8; first += BATCH) {
      Eight<Second> seconds[BATCH];
      Eight<Third> thirds[BATCH];
      float row_factors[BATCH];
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        const int row = top + first + i;
        const bool inside = row < end && left < columns;
        rows[first + i].load(x.at(row) + left, inside);
        if constexpr (ACTIVATION != IDENTITY) {
          seconds[i].load(second.at(row) + left, inside);
        }
        if constexpr (ACTIVATION == SWIGLU_BACKWARD) {
          thirds[i].load(third.at(row) + left, inside && !is_up);
        }
        row_factors[i] = ACTIVATION == SCALED && inside ? to_float(third(row)) : 0.f;
      }
      UNROLL
      for (int i = 0; i < BATCH && ACTIVATION != IDENTITY; i++) {
        float values[8];
        UNROLL
        for (int c = 0; c < 8; c++) {
          const float given = rows[first + i][c];
          values[c] = ACTIVATION == SCALED   ? given * row_factors[i] * seconds[i][c]
                      : ACTIVATION == SWIGLU ? swiglu(given, seconds[i][c])
                      : is_up ? swiglu(seconds[i][c], given)
                              : given * thirds[i][c] * silu_derivative(seconds[i][c]);
        }
        rows[first + i].set(values);
      }
    }
  }
};

struct SharedStorage {
  alignas(16) float amax_of_warp[THREADS / 32][TILE];
  alignas(16) float scales[TILE];
  alignas(16) float reciprocals[TILE];
  // Eight bytes from each thread. The pieces of a row are permuted against bank conflicts.
  u64 transposed[TILE][TILE / 8];
};

inline void store_by_rows(const Patch& patch, const Strided<e4m3, 1>& data,
                          const Strided<float, 2>& scales, int top, int end, int left,
                          bool has_columns) {
  UNROLL
  for (int r = 0; r < 8; r++) {
    float values[8];
    UNROLL
    for (int c = 0; c < 8; c++) {
      values[c] = patch.rows[r][c];
    }
    const float scale = scale_row_block(values);
    if (top + r < end && has_columns) {
      store_row_block(data, scales, top + r, left, values, scale);
    }
  }
}

inline void find_column_scales(SharedStorage& shared, const Patch& patch) {
  UNROLL
  for (int c = 0; c < 8; c++) {
    float amax = 0.f;
    UNROLL
    for (int r = 0; r < 8; r++) {
      amax = max_keeping_nan(amax, fabsf(patch.rows[r][c]));
    }
    amax = max_keeping_nan(amax, shfl_xor(amax, 16));
    if (lane_id() < 16) {
      shared.amax_of_warp[threadIdx.x / 32][lane_id() * 8 + c] = amax;
    }
  }
  __syncthreads();
  if (threadIdx.x < TILE) {
    float amax = 0.f;
    UNROLL
    for (int warp = 0; warp < THREADS / 32; warp++) {
      amax = max_keeping_nan(amax, shared.amax_of_warp[warp][threadIdx.x]);
    }
    shared.scales[threadIdx.x] = ScaleRule().scale_for(amax);
    shared.reciprocals[threadIdx.x] = 1.f / shared.scales[threadIdx.x];
  }
  __syncthreads();
}

inline void transpose(SharedStorage& shared, const Patch& patch) {
  UNROLL
  for (int c = 0; c < 8; c++) {
    const int column = threadIdx.x % 16 * 8 + c;
    u64 bytes = 0;
    UNROLL
    for (int r = 0; r < 8; r += 2) {
      const auto scaled = [&](int row) {
        return divide(patch.rows[row][c], shared.scales[column], shared.reciprocals[column]);
      };
      bytes |= u64(round_to_e4m3_pair(scaled(r), scaled(r + 1))) << 8 * r;
    }
    shared.transposed[column][threadIdx.x / 16 ^ column / 8] = bytes;
  }
  __syncthreads();
}

// `ranges` is absent without groups. `data` may be absent too. The rows of `transposed_data` have
// `padded_rows` values.
KERNEL(THREADS, 3)
quantize_both(Strided<const Value, 1> x, Strided<const Second, 1> second,
              Strided<const Third, 1> third, const RowRange* ranges, Strided<e4m3, 1> data,
              Strided<float, 2> scales, Strided<e4m3, 1> transposed_data,
              Strided<float, 2> transposed_scales, int rows, int columns, int padded_rows) {
  // The two halves of a gradient are neighbouring blocks, which share their reads in L2.
  constexpr int HALVES = ACTIVATION == SWIGLU_BACKWARD ? 2 : 1;
  __shared__ SharedStorage shared;
  const unsigned across = ceil_div(columns, TILE);
  const int tile_row = blockIdx.x / HALVES / across;
  const int first_column = blockIdx.x / HALVES % across * TILE;
  const bool is_up = blockIdx.x % HALVES;
  const int first_out = first_column + (is_up ? columns : 0);
  pdl_launch_dependents();
  pdl_wait();

  const RowRange range = ranges ? ranges[tile_row] : RowRange{tile_row * TILE, rows};
  const int top = range.begin + threadIdx.x / 16 * 8;
  const int left = threadIdx.x % 16 * 8;
  Patch patch;
  patch.load(x, second, third, top, range.end, first_column + left, columns, is_up);
  if (data.data) {
    store_by_rows(patch, data, scales, top, range.end, first_out + left,
                  first_column + left < columns);
  }

  find_column_scales(shared, patch);
  transpose(shared, patch);
  if (threadIdx.x < TILE && first_column + threadIdx.x < columns) {
    transposed_scales(first_out + threadIdx.x, tile_row) = shared.scales[threadIdx.x];
  }
  UNROLL
  for (int column = threadIdx.x / 16; column < TILE; column += THREADS / 16) {
    if (first_column + column < columns && tile_row * TILE + left < padded_rows) {
      *(u64*)(transposed_data.at(first_out + column) + tile_row * TILE + left) =
          shared.transposed[column][threadIdx.x % 16 ^ column / 8];
    }
  }
}

// Starts each group of rows on a block of its own in the transpose. It fills `ranges` for `tiles`
// blocks, and gives each group's end there, or -1 for all if the offsets are bad.
// One warp does it all. Bound by latency.
KERNEL(32)
align_groups(Strided<const Offset, 1> offsets, int groups, int rows, int tiles, RowRange* ranges,
             int* aligned_ends) {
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
