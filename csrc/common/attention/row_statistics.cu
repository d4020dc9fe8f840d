// What the backward needs of each query: its lse, in powers of two, and
//   delta = sum of d_out * out - d_lse
// The two floats lie side by side. Eight lanes own a row. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;  // of the operands
};

#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int THREADS = 256;
constexpr int LANES = 8;
constexpr int VEC = 16 / sizeof(Config::Value);

// `d_lse` may be absent.
KERNEL(THREADS)
row_statistics(Strided<const Config::Value, 3> out, Strided<const Config::Value, 3> d_out,
               Strided<const float, 3> lse, Strided<const float, 3> d_lse,
               Strided<float, 3> statistics, int heads, int rows, int size) {
  const unsigned blocks_per_head = ceil_div(rows, THREADS / LANES);
  const unsigned matrix = blockIdx.x / blocks_per_head;
  const unsigned z = matrix / heads;
  const unsigned head = matrix % heads;
  const int row = blockIdx.x % blocks_per_head * (THREADS / LANES) + threadIdx.x / LANES;
  pdl_launch_dependents();
  pdl_wait();

  const float row_lse = row < rows ? lse(z, head, row) : 0.f;
  float delta = 0.f;
  for (int left = threadIdx.x % LANES * VEC; left < size; left += 2 * LANES * VEC) {
    Vec<Config::Value, VEC> a[2], b[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
      const int column = left + i * LANES * VEC;
      a[i].load_streaming(out.at(z, head, row) + column, row < rows && column < size);
      b[i].load_streaming(d_out.at(z, head, row) + column, row < rows && column < size);
    }
    UNROLL
    for (int i = 0; i < 2 * VEC; i++) {
      delta += a[i / VEC][i % VEC] * b[i / VEC][i % VEC];
    }
  }
  UNROLL
  for (int step = 1; step < LANES; step *= 2) {
    delta += shfl_xor(delta, step);
  }
  if (threadIdx.x % LANES == 0 && row < rows) {
    delta -= d_lse.data ? d_lse(z, head, row) : 0.f;
    *(float2*)statistics.at(z, head, row) = {row_lse * LOG2_E, delta};
  }
}
