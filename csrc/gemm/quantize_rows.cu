// RMSNorm or SwiGLU, quantised to e4m3 with a scale for each 128 values of a row.
// A thread owns eight values at a time. A block owns SPAN columns of a row, or with RMS_NORM the
// whole row, which it reads again from L2. Bound by GPU memory, and for a few rows by latency.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                      // of the input
  using Second = PLANNED;                     // of `second`
  static constexpr int ACTIVATION = PLANNED;  // an Activation, applied to what it reads
};

#include "gemm/activation.cuh"
#include "gemm/scaling.cuh"

constexpr int THREADS = 256;
constexpr int SPAN = 8 * THREADS;
constexpr int KEPT_SPANS = Config::ACTIVATION == RMS_NORM ? 2 : 1;  // which stay in registers

struct Row {
  const Config::Value* x;
  const Config::Second* second;
  int columns;

  struct Loaded {
    Eight<Config::Value> x;
    Eight<Config::Second> second;
  };

  Loaded load(int column) const {
    Loaded loaded;
    loaded.x.load(x + column, column < columns);
    loaded.second.load(second + column, column < columns);
    return loaded;
  }

  // Calls visit(column, loaded) for this thread's part of each span from `first` to `end`.
  template <class Visit>
  void for_each(const Loaded (&kept)[KEPT_SPANS], int first, int end, Visit visit) const {
    UNROLL
    for (int i = 0; i < KEPT_SPANS; i++) {
      if (first + i * SPAN < end) {
        visit(first + i * SPAN + threadIdx.x * 8, kept[i]);
      }
    }
    for (int left = first + KEPT_SPANS * SPAN; left < end; left += SPAN) {
      visit(left + threadIdx.x * 8, load(left + threadIdx.x * 8));
    }
  }
};

inline float block_sum(float x) {
  __shared__ float of_warp[THREADS / 32];
  x = warp_sum(x);
  if (lane_id() == 0) {
    of_warp[threadIdx.x / 32] = x;
  }
  __syncthreads();
  float sum = 0.f;
  UNROLL
  for (int warp = 0; warp < THREADS / 32; warp++) {
    sum += of_warp[warp];
  }
  return sum;
}

// `second` has a row for each of x's, which for a norm's weight are all the same.
KERNEL(THREADS)
normalize_or_gate(Strided<const Config::Value, 1> x, Strided<const Config::Second, 1> second,
                  Strided<e4m3, 1> data, Strided<float, 2> scales, int columns, float eps) {
  const unsigned blocks_per_row = Config::ACTIVATION == RMS_NORM ? 1 : ceil_div(columns, SPAN);
  const unsigned r = blockIdx.x / blocks_per_row;
  const int first = blockIdx.x % blocks_per_row * SPAN;
  const int end = Config::ACTIVATION == RMS_NORM ? columns : first + SPAN;
  const Row row = {x.at(r), second.at(r), columns};
  pdl_launch_dependents();
  if (Config::ACTIVATION == RMS_NORM && r == 0 && threadIdx.x == 0) {
    prefetch_range_to_l2(row.second, columns * sizeof(Config::Second));
  }
  pdl_wait();

  Row::Loaded kept[KEPT_SPANS];
  UNROLL
  for (int i = 0; i < KEPT_SPANS; i++) {
    kept[i] = row.load(first + i * SPAN + threadIdx.x * 8);
  }
  float inverse_rms = 0.f;
  if constexpr (Config::ACTIVATION == RMS_NORM) {
    float squares = 0.f;
    row.for_each(kept, first, end, [&](int, const Row::Loaded& loaded) {
      UNROLL
      for (int c = 0; c < 8; c++) {
        squares += loaded.x[c] * loaded.x[c];
      }
    });
    inverse_rms = rsqrtf(block_sum(squares) / columns + eps);
  }

  row.for_each(kept, first, end, [&](int column, const Row::Loaded& loaded) {
    float values[8];
    UNROLL
    for (int c = 0; c < 8; c++) {
      values[c] = Config::ACTIVATION == RMS_NORM ? loaded.x[c] * inverse_rms * loaded.second[c]
                                                 : swiglu(loaded.x[c], loaded.second[c]);
      values[c] =
          to_float(from_float<Config::Value>(values[c]));  // as a pass of its own would store it
    }
    const float scale = scale_row_block(values);
    if (column < columns) {
      store_row_block(data, scales, r, column, values, scale);
    }
  });
}
