// What the attention kernels pass to those that merge.
#pragma once

// The parts that hold a token's partial results. With a count of 1 its keys were not split, and its
// result is already written.
struct alignas(8) Splits {
  int first, count;
};
