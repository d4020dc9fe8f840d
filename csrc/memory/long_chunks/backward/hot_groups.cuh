// A hot slot's run is too long for one warp of the reverse sweep. A hot group is an aligned group
// of 32 entries in the middle of a run. prepare/scan_runs.cu lists them, other warps reduce each to
// a partial sum, and the run's own warp then takes those sums in their place.
#pragma once
#include "memory/long_chunks/backward/work_list.cuh"
#include "memory/long_chunks/chunk.cuh"

// One chunk's table: the list of their numbers, and then a flag for every group.
struct HotGroups {
  WorkList list;
  int* is_hot;

  HotGroups(int* tables, const ChunkShape& shape, i64 chunk)
      : list{tables + chunk * (1 + 2 * shape.groups())}, is_hot(list.words + 1 + shape.groups()) {}

  void add(int group) const {
    list.add(group);
    is_hot[group] = 1;
  }

  // How many hot groups, up to 32, follow each other from `top` down to `bottom`.
  int consecutive(int top, int bottom) const {
    const int own = top - lane_id();
    const unsigned others = ballot(own < bottom || !is_hot[own]);
    return others ? __ffs(others) - 1 : 32;
  }
};

// A lane's columns of a hot group's sum.
template <int COLUMNS>
struct alignas(const_min(4 * COLUMNS, 16)) HotSum {
  float x[COLUMNS];
};
