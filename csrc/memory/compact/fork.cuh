// One pair of copy_rows on a compact pool, as decide_forks.cu leaves it for fork_rows.cu.
#pragma once
#include "memory/compact/allocator.cuh"

struct Fork {
  int source;
  int target;    // or -1, if nothing is to be done
  int inherits;  // whether it takes over the source's places, as that row is overwritten too
  int used;      // the source's, and so is the next
  int status;
};
