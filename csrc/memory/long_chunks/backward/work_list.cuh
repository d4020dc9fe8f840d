// A list that the warps of one launch add to, in no order, and those of a later one share out.
#pragma once
#include "common/ptx.cuh"

// Its first word is the count, which starts as 0.
struct WorkList {
  int* words;

  int count() const { return words[0]; }
  int operator[](int i) const { return words[1 + i]; }
  void add(int item) const { words[1 + atomicAdd(words, 1)] = item; }
};
