// On real slots a few runs take most of a chunk's writes. Such a hot run becomes a row of a dense
// matrix, whose product with u, on the tensor cores, is all that the run adds to its slot.
//
// Which runs are hot follows from counts alone, so it is the same on every launch. Their order in
// the matrix is not, but a row's product does not depend on its place.
#pragma once
#include "memory/long_chunks/chunk.cuh"

// Runs are counted at each of these lengths. Below the first, a dense row costs more than it saves.
constexpr int HOT_LEVELS = 8;
constexpr int hot_length(int level) { return (level % 2 ? 32 : 24) << level / 2; }

// The product takes the same time for one row as for hundreds, so a chunk has none unless some run
// passes this level, and would hold up its warp.
constexpr int LONG_LEVEL = 5;

// The weights of a row sum to under 2^HOT_WEIGHT_BITS. long_chunks/stages.py has the same.
constexpr int HOT_WEIGHT_BITS = 11;

// Of one chunk. It starts as zeros.
struct HotRuns {
  int rows;                // that are in use
  int longer[HOT_LEVELS];  // the runs with more than hot_length(level) writes

  // For a write that has `earlier` others before it in its run.
  void count(int earlier) {
    if (earlier < hot_length(0) || earlier % 8) {
      return;
    }
    UNROLL
    for (int level = 0; level < HOT_LEVELS; level++) {
      if (earlier == hot_length(level)) {
        atomicAdd(longer + level, 1);
      }
    }
  }

  // Runs with more writes than this are hot: as many as fit in `capacity` rows. 0 if none is.
  int threshold(int capacity) const {
    int length = 0;
    UNROLL
    for (int level = HOT_LEVELS - 1; level >= 0; level--) {
      if (longer[level] <= capacity) {
        length = hot_length(level);
      }
    }
    return longer[LONG_LEVEL] ? length : 0;
  }
};
