// Fills the blocks of a sparse result that its layout has room for, but does not use, with zeros.
// If the mask was past its capacity, all of them become NaN. Bound by GPU memory.
//
// Macros: Value (the type); BLOCK.
#include "common/tensor.cuh"

constexpr int THREADS = 256;
constexpr int VEC = 16 / sizeof(Value);

// `out` is contiguous, [Z, capacity, BLOCK, BLOCK].
KERNEL(THREADS)
fill_unused(Value* out, const int* stored_blocks, int Z, int capacity) {
  pdl_launch_dependents();
  pdl_wait();
  const bool fits = in_range(*stored_blocks, capacity + 1);
  const int first = fits ? *stored_blocks : 0;
  float filling[VEC];
  for (float& x : filling) {
    x = fits ? 0.f : not_a_number();
  }
  for (i64 i = blockIdx.x; i < i64(Z) * (capacity - first); i += gridDim.x) {
    const i64 block = i / (capacity - first) * capacity + first + i % (capacity - first);
    for (int element = threadIdx.x * VEC; element < BLOCK * BLOCK; element += THREADS * VEC) {
      Vec<Value, VEC>::store(out + block * BLOCK * BLOCK + element, filling);
    }
  }
}
