// Replaces each 128 x 128 diagonal block of the strictly lower triangular A by that of (I + A)^-1.
// This is forward substitution in float32. A block owns one diagonal block and a thread one of its
// columns, which it solves PANEL rows at a time. Bound by reads of shared memory.
//
// Macros: Operand (the matrices' type).
#include "memory/long_chunks/scaling.cuh"

constexpr int SIZE = 128;
constexpr int PANEL = 16;

struct SharedStorage {
  Operand solved[SIZE][SIZE];
};
EXPORT_SHARED_SIZE(SharedStorage);

// `overflows` gets NaN for each row with an element that does not fit, which is left as zero, and 0
// for the other rows.
KERNEL(SIZE)
invert_diagonal(Operand* A, int C, float* overflows) {
  __shared__ __align__(16) float panel[SIZE][PANEL + 4];  // rows of A, transposed
  auto& solved = ((SharedStorage*)dynamic_shared)->solved;
  const int column = threadIdx.x;
  A += i64(blockIdx.x) * SIZE * C + blockIdx.x % (C / SIZE) * SIZE + column;
  overflows += i64(blockIdx.x) * SIZE;
  overflows[column] = 0.f;

  Operand next[PANEL];
  UNROLL
  for (int i = 0; i < PANEL; i++) {
    next[i] = A[i * C];
  }
  for (int top = 0; top < SIZE; top += PANEL) {
    __syncthreads();
    UNROLL
    for (int i = 0; i < PANEL; i++) {
      panel[column][i] = to_float(next[i]);
    }
    __syncthreads();
    if (top + PANEL < SIZE) {
      UNROLL
      for (int i = 0; i < PANEL; i++) {
        next[i] = A[(top + PANEL + i) * C];
      }
    }

    // Start from the identity, and subtract what the rows above the panel give.
    float x[PANEL];
    UNROLL
    for (int i = 0; i < PANEL; i++) {
      x[i] = top + i == column;
    }
    UNROLL_BY(4)
    for (int j = column / 32 * 32; j < top; j++) {
      const float known = to_float(solved[j][column]);
      UNROLL
      for (int i = 0; i < PANEL; i++) {
        x[i] -= panel[j][i] * known;
      }
    }

    // Solve within the panel. Later rows use the rounded value, and so make up for its rounding.
    unsigned overflowed = 0;
    UNROLL
    for (int j = 0; j < PANEL; j++) {
      const bool fits = fabsf(x[j]) <= MAX_OPERAND<Operand>;
      const Operand rounded = from_float<Operand>(fits ? x[j] : 0.f);
      overflowed |= !fits << j;
      A[(top + j) * C] = rounded;
      solved[top + j][column] = rounded;
      UNROLL
      for (int i = j + 1; i < PANEL; i++) {
        x[i] -= panel[top + j][i] * to_float(rounded);
      }
    }
    for (; overflowed; overflowed &= overflowed - 1) {
      overflows[top + __ffs(overflowed) - 1] = not_a_number();
    }
  }
}
