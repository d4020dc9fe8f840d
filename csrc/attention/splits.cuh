// What decode.cu passes to merge.cu.
#pragma once

// The workers that hold partial results for a token. With a count of 1 its keys were not split, and
// its result is already written.
struct alignas(8) Splits {
  int first, count;
};
