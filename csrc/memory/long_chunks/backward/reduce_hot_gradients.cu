// Does the work of bank_gradient.cu for each hot group (hot_groups.cuh) of chunk n's entries: its
// sum goes to `group_sums`, and its entries' dot products to `start_dots`.
// The warps of a stream go through its list, which is empty unless some slot is hot. Bound by L2.
//
// Macros: those of chunk.cuh; Bank, Operand (types); VEC (columns for a lane).
#include "memory/long_chunks/backward/sweep_inputs.cuh"
#include "memory/long_chunks/row_sums.cuh"

KERNEL(128, 5)
reduce_hot_gradients(ChunkShape shape, int n, int width, int warps_per_stream, SortedTables tables,
                     StartRows start_rows, TokenGradients gradients, HotSum<VEC>* group_sums,
                     float* start_dots) {
  pdl_wait_then_launch();
  const int lane = lane_id();
  const int column = lane * VEC;
  const i64 stream = global_warp_id() / warps_per_stream;
  const i64 chunk = stream * shape.N + n;
  const WorkList hot = HotGroups(tables.hot_groups, shape, chunk).list;
  for (int job = global_warp_id() % warps_per_stream; job < hot.count(); job += warps_per_stream) {
    const int group = hot[job];
    const i64 first = chunk * shape.entries() + group * 32;
    const BackwardEntry entry = tables.entries[first + lane];
    const TokenInfo token = tables.tokens[chunk * shape.C + entry.token];
    const int slot = tables.sorted[first].slot;
    const int version = start_rows.version_of(shape, chunk, token, slot);
    // A run lies in one sequence, so all the lanes have the same scales.
    const float dv_scale = gradients.scale(false, chunk * shape.C + entry.token);
    const float dy_scale = gradients.scale(true, chunk * shape.C + entry.token);
    const float weight =
        entry.weight * entry.log_decay.decay() * (entry.is_read ? dy_scale : dv_scale);
    const unsigned read_lanes = ballot(entry.is_read);

    const Bank* start_row = start_rows.row(shape, stream, token, slot, version);
    Vec<Bank, VEC> start;
    start.load(start_row + column, column < width);
    const auto add_dot = [&](int i, float dot) {
      atomicAdd(start_dots + (first + i) * 2, dot * (read_lanes >> i & 1 ? dy_scale : dv_scale));
    };
    HotSum<VEC> sum = {};
    add_rows_and_dot(sum.x, gradients.row(stream, n, entry), weight, column < width ? column : 0,
                     start, add_dot);
    group_sums[(stream * shape.groups() + group) * 32 + lane] = sum;
  }
}
