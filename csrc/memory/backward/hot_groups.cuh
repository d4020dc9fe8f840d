// A hot slot's run is too long for one warp of the reverse sweep. A hot group is an aligned group
// of 32 entries in the middle of a run. prepare/scan_runs.cu lists them, other warps reduce each to
// a partial sum, and the run's own warp then takes those sums in their place.
#pragma once
#include "memory/chunk.cuh"

// One chunk's table: how many there are, their numbers in no order, and a flag for every group.
struct HotGroups {
  int* table;

  HotGroups(int* tables, const ChunkShape& shape, i64 chunk)
      : table(tables + chunk * (1 + 2 * shape.groups())) {}

  int& count() const { return table[0]; }
  int& listed(int i) const { return table[1 + 2 * i]; }
  int& is_hot(int group) const { return table[2 + 2 * group]; }

  void add(int group) const {
    listed(atomicAdd(&count(), 1)) = group;
    is_hot(group) = 1;
  }

  // How many hot groups, up to 32, follow each other from `group` to `last`, in direction `step`.
  int consecutive(int group, int step, int last) const {
    const int own = group + lane_id() * step;
    const unsigned others = ballot((own - last) * step > 0 || !is_hot(own));
    return others ? __ffs(others) - 1 : 32;
  }
};

// A lane's columns of a hot group's sum.
template <int COLUMNS>
struct alignas(const_min(4 * COLUMNS, 16)) HotSum {
  float x[COLUMNS];
};
