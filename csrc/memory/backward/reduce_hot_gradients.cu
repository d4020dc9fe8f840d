// Does the work of bank_gradient.cu for each hot group (hot_groups.cuh) of chunk n's entries: its
// sum goes to `hot_sums`, and its entries' dot products to `start_dots`.
// The warps of a stream go through its list, which is empty unless some slot is hot. Bound by L2.
//
// Macros: those of chunk.cuh; Bank, Operand (types); VEC (columns for a lane).
#include "memory/backward/hot_groups.cuh"
#include "memory/row_sums.cuh"

KERNEL(128, 5)
reduce_hot_gradients(ChunkShape shape, int n, int width, int warps_per_stream,
                     const TokenInfo* tokens, const SortedEntry* sorted,
                     const BackwardEntry* entries, const int* latest_versions,
                     Strided<const Bank, 3> banks, Strided<const Bank, 2> versions,
                     Strided<const Operand, 3> dv_dy, const float* dv_scales,
                     const float* dy_scales, HotSum<VEC>* hot_sums, float* start_dots,
                     int* hot_groups) {
  pdl_wait_then_launch();
  const int lane = lane_id();
  const int column = lane * VEC;
  const i64 stream = global_warp_id() / warps_per_stream;
  const i64 chunk = stream * shape.N + n;
  const WorkList hot = HotGroups(hot_groups, shape, chunk).list;
  for (int job = global_warp_id() % warps_per_stream; job < hot.count(); job += warps_per_stream) {
    const int group = hot[job];
    const i64 first = chunk * shape.entries() + group * 32;
    const BackwardEntry entry = entries[first + lane];
    const TokenInfo token = tokens[chunk * shape.C + entry.token];
    const int slot = sorted[first].slot;
    const int version = version_before(latest_versions, shape, chunk, token, slot);
    // A run lies in one sequence, so all the lanes have the same scales.
    const float dv_scale = -dv_scales[chunk * shape.C + entry.token];
    const float dy_scale = dy_scales[chunk * shape.C + entry.token];
    const float weight =
        entry.weight * entry.log_decay.decay() * (entry.is_read ? dy_scale : dv_scale);
    const unsigned read_lanes = ballot(entry.is_read);

    const Bank* start_row =
        version < 0 ? banks.at(token.bank, stream % shape.H, slot) : versions.at(stream, version);
    Vec<Bank, VEC> start;
    start.load(start_row + column, column < width);
    const auto add_dot = [&](int i, float dot) {
      atomicAdd(start_dots + (first + i) * 2, dot * (read_lanes >> i & 1 ? dy_scale : dv_scale));
    };
    HotSum<VEC> sum = {};
    add_rows_and_dot(sum.x, dv_dy.at(entry.is_read, stream, entry.token), weight,
                     column < width ? column : 0, start, add_dot);
    hot_sums[(stream * shape.groups() + group) * 32 + lane] = sum;
  }
}
