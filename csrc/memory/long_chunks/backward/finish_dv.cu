// Writes dv out from its operand, whose scale differs for each slab of columns, and brings that
// operand to one scale for its token. A warp owns one token. Bound by GPU memory.
//
// Macros: those of chunk.cuh; Value (dv's type), Operand.
#include "memory/long_chunks/chunk.cuh"

// A slab has at most 32 lanes of 8 columns.
constexpr int PER_LANE = 8;

KERNEL(128)
finish_dv(ChunkShape shape, int slab_width, Operand* operand, Strided<const float, 1> slab_scales,
          const float* common_scales, Strided<Value, 3> dv) {
  const unsigned stream = global_warp_id() / (shape.N * shape.C);
  const unsigned t = global_warp_id() % (shape.N * shape.C);
  if (t >= shape.T) {
    return;
  }
  operand += i64(global_warp_id()) * shape.D;
  Value* to = dv.at(stream / shape.H, t, stream % shape.H);
  const float reciprocal = 1.f / common_scales[global_warp_id()];
  for (int first = 0; first < shape.D; first += slab_width) {
    const float scale = slab_scales.at(first / slab_width)[global_warp_id()];
    const int end = min(first + slab_width, shape.D);
    const int column = first + lane_id();
    Operand x[PER_LANE];
    UNROLL
    for (int j = 0; j < PER_LANE; j++) {
      if (column + j * 32 < end) {
        x[j] = operand[column + j * 32];
      }
    }
    UNROLL
    for (int j = 0; j < PER_LANE; j++) {
      if (column + j * 32 < end) {
        to[column + j * 32] = from_float<Value>(to_float(x[j]) * scale);
        if (scale * reciprocal != 1.f) {
          operand[column + j * 32] = from_float<Operand>(to_float(x[j]) * (scale * reciprocal));
        }
      }
    }
  }
}
