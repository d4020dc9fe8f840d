// Quantises to e4m3, with a scale for each BLOCK_ROWS x 128 values.
// A block owns 128 x 128 values and a thread 8 x 8, which it reads along whichever side is
// contiguous. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                         // of the input
  static constexpr int BLOCK_ROWS = PLANNED;     // that share a scale: 1 or 128
  static constexpr bool COLUMN_MAJOR = PLANNED;  // whether the input's columns are contiguous
};

#include "gemm/scaling.cuh"

constexpr int THREADS = 256;
constexpr int TILE = SCALE_BLOCK;
constexpr bool SCALE_PER_ROW = Config::BLOCK_ROWS == 1;

// The rows of `data` are padded with zeros to `padded_columns`.
struct Quantized {
  Strided<e4m3, 2> data;
  Strided<float, 3> scales;
  int rows, columns, padded_columns;
};

// Where a thread's 8 x 8 values start in the tile.
struct Corner {
  unsigned row, column;
};

// Sixteen neighbouring lanes share their rows, as row_amax needs.
inline Corner corner_by_rows() { return {threadIdx.x / 16 * 8, threadIdx.x % 16 * 8}; }

// A warp takes 32 rows of 64 columns: of 16-bit columns, it reads as long a piece as it writes.
inline Corner corner_by_squares() {
  const unsigned warp = threadIdx.x / 32;
  return {warp % 4 * 32 + threadIdx.x % 4 * 8, warp / 4 * 64 + threadIdx.x / 4 % 8 * 8};
}

// A thread's 8 x 8 values. A line is a row, or with BY_COLUMNS a column.
template <bool BY_COLUMNS>
struct Patch {
  static constexpr int VEC = 16 / sizeof(Config::Value);
  Vec<Config::Value, VEC> lines[8][8 / VEC];

  void load(const Strided<const Config::Value, 3>& x, unsigned batch, int top, int left, int rows,
            int columns) {
    UNROLL
    for (int i = 0; i < 8; i++) {
      UNROLL
      for (int j = 0; j < 8; j += VEC) {
        const int row = top + (BY_COLUMNS ? j : i);
        const int column = left + (BY_COLUMNS ? i : j);
        const bool inside = row < rows && column < columns;
        // By columns, a warp takes only a piece of each line, and the other warps the rest.
        if constexpr (BY_COLUMNS) {
          load_with_l2_prefetch<16>(lines[i][j / VEC].words, x.at(batch, row, column), inside);
        } else {
          lines[i][j / VEC].load_streaming(x.at(batch, row, column), inside);
        }
      }
    }
  }

  float operator()(int r, int c) const {
    return BY_COLUMNS ? lines[c][r / VEC][r % VEC] : lines[r][c / VEC][c % VEC];
  }
};

// Lane r of each 8 gets the amax of the patch's row r, over the 16 patches of a tile's row.
template <class Values>
float row_amax(const Values& patch) {
  float amax[8] = {};
  UNROLL
  for (int r = 0; r < 8; r++) {
    UNROLL
    for (int c = 0; c < 8; c++) {
      amax[r] = max_keeping_nan(amax[r], fabsf(patch(r, c)));
    }
  }
  UNROLL
  for (int r = 0; r < 8; r++) {
    amax[r] = amax_across<16>(amax[r]);
  }
  float own = amax[0];
  UNROLL
  for (int r = 1; r < 8; r++) {
    own = threadIdx.x % 8 == r ? amax[r] : own;
  }
  return own;
}

template <class Values>
float tile_amax(const Values& patch) {
  __shared__ float of_warp[THREADS / 32];
  float amax = 0.f;
  UNROLL
  for (int r = 0; r < 8; r++) {
    UNROLL
    for (int c = 0; c < 8; c++) {
      amax = max_keeping_nan(amax, fabsf(patch(r, c)));
    }
  }
  amax = amax_across<32>(amax);
  if (lane_id() == 0) {
    of_warp[threadIdx.x / 32] = amax;
  }
  __syncthreads();
  UNROLL
  for (int warp = 0; warp < THREADS / 32; warp++) {
    amax = max_keeping_nan(amax, of_warp[warp]);
  }
  return amax;
}

template <bool BY_COLUMNS>
void quantize_tile(const Strided<const Config::Value, 3>& x, const Quantized& out, unsigned batch,
                   int tile_row, int tile_column, ScaleRule rule) {
  const Corner corner = BY_COLUMNS && !SCALE_PER_ROW ? corner_by_squares() : corner_by_rows();
  const int top = tile_row * TILE + corner.row;
  const int left = tile_column * TILE + corner.column;
  Patch<BY_COLUMNS> patch;
  patch.load(x, batch, top, left, out.rows, out.columns);

  float amax;
  if constexpr (SCALE_PER_ROW) {
    amax = row_amax(patch);
  } else {
    amax = tile_amax(patch);
  }
  const float own_scale = rule.scale_for(amax);
  const float own_reciprocal = 1.f / own_scale;
  const int own_row = top + threadIdx.x % 8;
  if (threadIdx.x % 16 < 8 && own_row < out.rows && own_row % Config::BLOCK_ROWS == 0) {
    out.scales(batch, own_row / Config::BLOCK_ROWS, tile_column) = own_scale;
  }

  UNROLL
  for (int r = 0; r < 8; r++) {
    const int owner = lane_id() / 8 * 8 + r;
    const float scale = SCALE_PER_ROW ? shfl(own_scale, owner) : own_scale;
    const float reciprocal = SCALE_PER_ROW ? shfl(own_reciprocal, owner) : own_reciprocal;
    float scaled[8];
    UNROLL
    for (int c = 0; c < 8; c++) {
      scaled[c] = divide(patch(r, c), scale, reciprocal);
    }
    if (top + r < out.rows && left < out.padded_columns) {
      store_e4m3<8>(out.data.at(batch, top + r) + left, scaled);
    }
  }
}

KERNEL(THREADS)
quantize(Strided<const Config::Value, 3> x, Strided<e4m3, 2> data, Strided<float, 3> scales,
         int rows, int columns, int padded_columns, float min_amax, int pow2) {
  const unsigned across = ceil_div(columns, TILE);
  const unsigned down = ceil_div(rows, TILE);
  const unsigned batch = blockIdx.x / (across * down);
  // Blocks that run together read neighbouring memory.
  const int tile_column = Config::COLUMN_MAJOR ? blockIdx.x / down % across : blockIdx.x % across;
  const int tile_row = Config::COLUMN_MAJOR ? blockIdx.x % down : blockIdx.x / across % down;
  pdl_launch_dependents();
  pdl_wait();
  quantize_tile<Config::COLUMN_MAJOR>(x, {data, scales, rows, columns, padded_columns}, batch,
                                      tile_row, tile_column, {min_amax, bool(pow2)});
}
