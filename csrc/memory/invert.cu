// Replaces each 128 x 128 diagonal block of the strictly lower triangular A by that of (I + A)^-1.
// Forward substitution in float32, one thread for each column, PANEL rows at a time.
// Macros: Work.
#include "common.cuh"

constexpr int SIZE = 128, PANEL = 16;

KERNEL(SIZE)
invert_diagonal(Work* A, int C) {
  __shared__ __align__(16) float panel[SIZE][PANEL + 4];  // transposed rows of A
  Work(*solved)[SIZE] = (Work(*)[SIZE])dynamic_shared;
  const int column = threadIdx.x;
  A += i64(blockIdx.x) * SIZE * C + blockIdx.x % (C / SIZE) * SIZE + column;

  Work next[PANEL];
  UNROLL for (int i = 0; i < PANEL; i++) next[i] = A[i * C];
  for (int top = 0; top < SIZE; top += PANEL) {
    __syncthreads();
    UNROLL for (int i = 0; i < PANEL; i++) panel[column][i] = to_float(next[i]);
    __syncthreads();
    if (top + PANEL < SIZE) {
      UNROLL for (int i = 0; i < PANEL; i++) next[i] = A[(top + PANEL + i) * C];
    }
    float x[PANEL];
    UNROLL for (int i = 0; i < PANEL; i++) x[i] = top + i == column;
    _Pragma("unroll 4") for (int j = column / 32 * 32; j < top; j++) {
      const float known = to_float(solved[j][column]);
      UNROLL for (int i = 0; i < PANEL; i++) x[i] -= panel[j][i] * known;
    }
    UNROLL for (int j = 0; j < PANEL; j++) {
      // Later rows use the rounded value, and so make up for its rounding.
      const Work rounded = from_float<Work>(x[j]);
      solved[top + j][column] = A[(top + j) * C] = rounded;
      UNROLL for (int i = j + 1; i < PANEL; i++) x[i] -= panel[top + j][i] * to_float(rounded);
    }
  }
}
