// A hot slot's run is too long for one warp. A stretch is an aligned group of 32 records in the
// middle of a run. trace.cu lists them, condense.cu sums each with a warp of its own, and the
// run's warp then takes the sums in their place.
#pragma once
#include "memory/plan.cuh"

// For each chunk: how many there are, their groups in no order, and a flag for every group.
struct Stretches {
  int* table;

  Stretches of(const Shape& shape, i64 chunk) const { return {table + chunk * (1 + 2 * shape.groups())}; }
  int& count() const { return table[0]; }
  int& listed(int i) const { return table[1 + 2 * i]; }
  int& flag(int group) const { return table[2 + 2 * group]; }

  void add(int group) const { listed(atomicAdd(&count(), 1)) = group, flag(group) = 1; }
  // How many stretches, up to 32, follow each other from `group` on, in the direction `step`.
  int consecutive(int group, int step, int last) const {
    const int own = group + lane_index() * step;
    const unsigned others = ballot((own - last) * step > 0 || !flag(own));
    return others ? __ffs(others) - 1 : 32;
  }
};

// A stretch's sum for one slab of columns: VEC floats for each lane.
#ifdef VEC
struct alignas(at_most(4 * VEC, 16)) Condensed { float x[VEC]; };
#endif
