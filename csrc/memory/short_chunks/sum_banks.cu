// Sums `count` sets of banks, and rounds the result: out[n, h, s] = sum over i of banks[i, n, h,
// s]. One set gives a copy, and none gives zeros. A block takes some rows at a time, and a thread
// eight columns of one. Bound by GPU memory.
//
// Macros: In, Out (types).
#include "common/tensor.cuh"

constexpr int THREADS = 256;
constexpr int ROWS = 128;
constexpr int COLUMNS = 8;

struct BankShape {
  int N, H, S, D;
};

// A thread's columns move in accesses of at most 16 bytes.
template <class T>
constexpr int PER_ACCESS = const_min(COLUMNS, 16 / sizeof(T));

inline void sum_columns(Out* to, const In* from, int count, i64 stride) {
  float sums[COLUMNS] = {};
  UNROLL_BY(4)
  for (int i = 0; i < count; i++) {
    Vec<In, PER_ACCESS<In>> parts[COLUMNS / PER_ACCESS<In>];
    UNROLL
    for (int c = 0; c < COLUMNS; c += PER_ACCESS<In>) {
      parts[c / PER_ACCESS<In>].load(from + i * stride + c);
    }
    UNROLL
    for (int c = 0; c < COLUMNS; c++) {
      sums[c] += parts[c / PER_ACCESS<In>][c % PER_ACCESS<In>];
    }
  }
  UNROLL
  for (int c = 0; c < COLUMNS; c += PER_ACCESS<Out>) {
    Vec<Out, PER_ACCESS<Out>>::store(to + c, sums + c);
  }
}

// If `wanted` is given and holds 0, nothing is done.
KERNEL(THREADS)
sum_banks(BankShape shape, Strided<Out, 3> out, Strided<const In, 4> banks, int count,
          const int* wanted) {
  const int per_bank = ceil_div(shape.S, ROWS);
  const i64 jobs = wanted && !*wanted ? 0 : i64(shape.N) * shape.H * per_bank;
  const unsigned per_row = shape.D / COLUMNS;
  for (i64 job = blockIdx.x; job < jobs; job += gridDim.x) {
    const int first = job % per_bank * ROWS;
    const int h = job / per_bank % shape.H;
    const int n = job / per_bank / shape.H;
    for (unsigned i = threadIdx.x; i < min(ROWS, shape.S - first) * per_row; i += THREADS) {
      const int slot = first + i / per_row;
      const int column = i % per_row * COLUMNS;
      sum_columns(out.at(n, h, slot) + column, banks.at(0, n, h, slot) + column, count,
                  banks.strides[0]);
    }
  }
}
