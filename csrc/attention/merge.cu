// Merges partial results by their log-sum-exps, in a fixed order. A row is shared by `share` warps,
// which take `lanes` * VEC columns at a time. Each group of `lanes` lanes takes some of the parts.
// Bound by the latency of L2 for a few rows, and by GPU memory for many.
// Macros: Part, Result; VEC.
#include <ptx_async.cuh>

#include "attention/route.cuh"
#include "common.cuh"

constexpr int BATCH = 4;  // parts that a lane has in flight

inline void merge_columns(const Strided<const Part, 3>& parts, const Strided<const float, 3>& lses, Route route,
    unsigned token,
                          unsigned head, int column, int size, int lanes, Result* out, float* lse) {
  const int groups = 32 / lanes;
  float peak = LOWEST, total = 0.f, sum[VEC] = {};
  const auto raise_peak = [&](float other) {
    const float higher = fmaxf(peak, other), shrink = expf(peak - higher);
    peak = higher, total *= shrink;
    UNROLL for (int c = 0; c < VEC; c++) sum[c] *= shrink;
  };
  for (int first = 0; first < route.count; first += groups * BATCH) {
    Vec<Part, VEC> values[BATCH];
    float logs[BATCH], highest = LOWEST;
    UNROLL for (int j = 0; j < BATCH; j++) {
      const int i = first + j * groups + lane_index() / lanes;
      values[j].load_once(parts.at(route.first + i, token, head) + column, i < route.count && column < size);
      logs[j] = i < route.count ? lses(route.first + i, token, head) : minus_infinity();
    }
    UNROLL for (int j = 0; j < BATCH; j++) highest = fmaxf(highest, logs[j]);
    raise_peak(highest);
    UNROLL for (int j = 0; j < BATCH; j++) {
      const float weight = expf(logs[j] - peak);
      total += weight;
      // A part that saw no key may hold anything.
      UNROLL for (int c = 0; c < VEC; c++) if (weight != 0.f) sum[c] += weight * values[j][c];
    }
  }
  for (int step = lanes; step < 32; step *= 2) {
    raise_peak(from_xor(peak, step));
    total += from_xor(total, step);
    UNROLL for (int c = 0; c < VEC; c++) sum[c] += from_xor(sum[c], step);
  }
  if (lane_index() >= lanes || column >= size) return;
  UNROLL for (int c = 0; c < VEC; c++) sum[c] = total == 0.f ? 0.f : sum[c] / total;
  Vec<Result, VEC>::store(out + column, sum);
  if (column == 0) *lse = peak + logf(total);
}

// Without `routes`, every token has all `count` parts.
KERNEL(128)
merge(Strided<const Part, 3> parts, Strided<const float, 3> lses, const Route* routes, Strided<Result, 2> out,
      Strided<float, 2> lse, int count, int tokens, int heads, int size, int lanes, unsigned share) {
  const unsigned row = warp_index() / share, token = row / heads, head = row % heads;
  let_next_kernel_start(), wait_for_previous_kernel();
  if (token >= tokens) return;
  const Route route = routes ? routes[token] : Route{0, count};
  if (routes && route.count == 1) return;
  NO_UNROLL for (int first = warp_index() % share * lanes * VEC; first < size; first += share * lanes * VEC)
    merge_columns(parts, lses, route, token, head, first + lane_index() % lanes * VEC, size, lanes,
        out.at(token, head), lse.at(token, head));
}
