// Fills the blocks of a sparse result that its layout has room for, but does not use, with zeros.
// If the mask was past its capacity, all of them become NaN. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                 // of the result
  static constexpr int BLOCK = PLANNED;  // the side of a layout's block
};

#include "common/tensor.cuh"

constexpr int THREADS = 256;
constexpr int VEC = 16 / sizeof(Config::Value);

// `out` is contiguous, [Z, capacity, BLOCK, BLOCK].
KERNEL(THREADS)
fill_unused(Config::Value* out, const int* stored_blocks, int Z, int capacity) {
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
    for (int element = threadIdx.x * VEC; element < Config::BLOCK * Config::BLOCK;
         element += THREADS * VEC) {
      Vec<Config::Value, VEC>::store(out + block * Config::BLOCK * Config::BLOCK + element,
                                     filling);
    }
  }
}
