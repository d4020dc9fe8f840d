// Reduces each hot group (hot_groups.cuh) of chunk n's updates to one step, for update.cu:
//   row = hot_decays[group] * row + hot_sums[group]
// The warps of a stream go through its list, which is empty unless some slot is hot. Bound by L2.
//
// Macros: those of chunk.cuh; Operand (the type of u); VEC (columns for a lane).
#include "memory/hot_groups.cuh"
#include "memory/row_sums.cuh"

// The product of x over this lane and all later ones.
inline float suffix_product(float x) {
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const float later = shfl(x, lane_id() + step);
    if (lane_id() + step < 32) {
      x *= later;
    }
  }
  return x;
}

KERNEL(128)
reduce_hot_updates(ChunkShape shape, int n, int width, int warps_per_stream, const Update* updates,
                   int* hot_groups, Strided<const Operand, 2> u, const float* u_scales,
                   HotSum<VEC>* hot_sums, float* hot_decays) {
  pdl_wait_then_launch();
  const int lane = lane_id();
  const int slabs = ceil_div(width, 32 * VEC);
  const i64 stream = global_warp_id() / warps_per_stream;
  const i64 chunk = stream * shape.N + n;
  const HotGroups hot(hot_groups, shape, chunk);
  for (int job = global_warp_id() % warps_per_stream; job < hot.count() * slabs;
       job += warps_per_stream) {
    const int group = hot.listed(job / slabs);
    const int column = (job % slabs * 32 + lane) * VEC;
    const Update update = updates[chunk * shape.entries() + group * 32 + lane];
    const float decay_from_here = suffix_product(update.decay);
    const float decay_after = shfl(decay_from_here, lane + 1);
    const float u_scale = u_scales[chunk * shape.C + update.token];
    const float weight = update.weight * u_scale * (lane < 31 ? decay_after : 1.f);
    HotSum<VEC> sum = {};
    add_rows<32>(sum.x, u.at(stream, update.token), weight, column, column < width);
    hot_sums[((stream * shape.groups() + group) * slabs + job % slabs) * 32 + lane] = sum;
    if (lane == 0) {
      hot_decays[stream * shape.groups() + group] = decay_from_here;
    }
  }
}
