// Adds up the partial results of each strip that was split (layout.cuh), in a fixed order.
// A thread owns one element. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Out = PLANNED;                             // of the result
  static constexpr bool OUT_WIDE_MAJOR = PLANNED;  // whether the result's rows are contiguous
};

#include "blocksparse/layout.cuh"
#include "common/tensor.cuh"

// `split_strips` has `count` records, in which `begin` and `end` are slots.
KERNEL(128)
reduce_splits(Strided<Config::Out, 4> out, Strided<const float, 4> parts, const Task* split_strips,
              int count, Problem problem) {
  // 128 neighbouring blocks take a square of 128 x 128.
  const unsigned squares = ceil_div(problem.dense, 128);
  const unsigned strip_index = blockIdx.x / 128 / squares;
  const unsigned z = strip_index / count;
  const unsigned in_square = blockIdx.x % 128;
  const int row = Config::OUT_WIDE_MAJOR ? in_square : threadIdx.x;
  const int wide =
      blockIdx.x / 128 % squares * 128 + (Config::OUT_WIDE_MAJOR ? threadIdx.x : in_square);
  pdl_launch_dependents();
  pdl_wait();

  const Task task = split_strips[strip_index % count];
  if (wide >= problem.dense || unsigned(task.head) >= problem.H ||
      !in_range(task.strip * i64(STRIP) + row, problem.rows)) {
    return;
  }
  float sum = 0.f;
  if (task.begin < 0 || task.end > problem.slots) {
    sum = not_a_number();
  } else {
    UNROLL_BY(8)
    for (int slot = task.begin; slot < task.end; slot++) {
      sum += parts(z, slot, row, wide);
    }
  }
  out(z, task.head, task.strip * STRIP + row, wide) = from_float<Config::Out>(sum);
}
