// Sums the stretches (stretch.cuh) of chunk n. The warps of a stream go through its list, which is
// empty unless some slot is hot. Bound by L2. Macros: those of plan.cuh; Bank, Work; VEC.
#include "memory/rows.cuh"
#include "memory/stretch.cuh"

// For update.cu: row = decays[group] * row + sums[group] does the stretch's 32 steps.
KERNEL(128)
condense_updates(Shape shape, int n, int width, int share, const Update* updates, Stretches stretches,
                 Strided<const Work, 2> u, const float* u_units, Condensed* sums, float* decays) {
  follow_previous_kernel();
  const int lane = lane_index(), slabs = (width - 1) / (32 * VEC) + 1;
  const i64 stream = warp_index() / share, chunk = stream * shape.N + n;
  stretches = stretches.of(shape, chunk);
  for (int job = warp_index() % share; job < stretches.count() * slabs; job += share) {
    const int group = stretches.listed(job / slabs), column = (job % slabs * 32 + lane) * VEC;
    const Update update = updates[chunk * shape.entries() + group * 32 + lane];
    float from_here = update.decay;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const float later = from_lane(from_here, lane + step);
      if (lane + step < 32) from_here *= later;
    }
    const float after = from_lane(from_here, lane + 1),
        weight = update.weight * u_units[chunk] * (lane < 31 ? after : 1.f);
    Condensed sum = {};
    add_rows<32>(sum.x, u.at(stream, update.token), weight, column, column < width, [](int, auto*) {});
    sums[((stream * shape.groups() + group) * slabs + job % slabs) * 32 + lane] = sum;
    if (lane == 0) decays[stream * shape.groups() + group] = from_here;
  }
}

// For retreat.cu, with the same arguments: the stretch's sum, and its entries' dot products.
KERNEL(128, 6)
condense_marks(Shape shape, int n, int width, int share, const Token* tokens, const Sorted* sorted, const Mark* marks,
               const int* latest, Strided<const Bank, 3> bank, Strided<const Bank, 2> versions,
               Strided<const Work, 3> incoming, const float* dv_units, const float* dy_units, Condensed* sums,
                   float* dots, Stretches stretches) {
  follow_previous_kernel();
  const int lane = lane_index(), column = lane * VEC;
  const i64 stream = warp_index() / share, chunk = stream * shape.N + n;
  stretches = stretches.of(shape, chunk);
  for (int job = warp_index() % share; job < stretches.count(); job += share) {
    const int group = stretches.listed(job);
    const i64 first = chunk * shape.entries() + group * 32;
    const Mark mark = marks[first + lane];
    const Token token = tokens[chunk * shape.C + mark.token];
    const int slot = sorted[first].slot, version = version_before(latest, shape, chunk, token, slot);
    const float dv_unit = -dv_units[chunk], dy_unit = dy_units[chunk];
    const float weight = mark.weight * mark.log.decay() * (mark.is_read ? dy_unit : dv_unit);
    const unsigned reads = ballot(mark.is_read);
    Vec<Bank, VEC> start;
    start.load((version < 0 ? bank.at(token.home, stream % shape.H, slot) : versions.at(stream, version)) + column,
        column < width);
    Condensed sum = {};
    add_rows_and_dot(sum.x, incoming.at(mark.is_read, stream, mark.token), weight, column, column < width, start,
                     [&](int i, float dot) {
                       atomicAdd(dots + (first + i) * 2, dot * (reads >> i & 1 ? dy_unit : dv_unit));
                     });
    sums[(stream * shape.groups() + group) * 32 + lane] = sum;
  }
}
