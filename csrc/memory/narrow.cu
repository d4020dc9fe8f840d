// Converts rows of values to matrix operands, scaled for each chunk. One warp for each token.
// Macros: those of plan.cuh; Value (the type given), Work.
#include "memory/plan.cuh"

constexpr int HEADROOM = 9;  // bits left for the triangular solve to grow a value

// One token of `chunks` chunks from chunk n on. A token without a bank counts as zeros.
struct Row {
  unsigned stream, t;
  i64 chunk;
  const Value* values;
  i64 stride;

  Row(const Shape& shape, int n, int chunks, const Token* tokens, const Strided<const Value, 4>& x) {
    stream = warp_index() / (chunks * shape.C), t = warp_index() % (chunks * shape.C);
    chunk = i64(stream) * shape.N + n + t / shape.C;
    const bool live = tokens[chunk * shape.C + t % shape.C].home >= 0;
    values = live ? x.at(stream / shape.H, t, stream % shape.H) : nullptr, stride = x.strides[3];
  }

  template <class Visit> void for_each(int width, Visit visit) const {
    for (int first = lane_index(); first < width; first += 256) {
      Value x[8] = {};
      UNROLL for (int j = 0; j < 8; j++) if (values && first + j * 32 < width) x[j] = values[(first + j * 32) * stride];
      UNROLL for (int j = 0; j < 8; j++) if (first + j * 32 < width) visit(first + j * 32, to_float(x[j]));
    }
  }
};

KERNEL(128)
measure(Shape shape, const Token* tokens, Strided<const Value, 4> x, float* peaks) {
  const Row row(shape, 0, shape.N, tokens, x);
  float peak = 0.f;
  row.for_each(shape.D, [&](int, float value) { peak = fmaxf(peak, fabsf(value)); });
  raise_peak(peaks + row.chunk, peak);
}

KERNEL(128)
narrow(Shape shape, int n, int chunks, int width, const Token* tokens, Strided<const Value, 4> x, const float* peaks,
       Strided<Work, 2> out, float* units) {
  follow_previous_kernel();
  const Row row(shape, n, chunks, tokens, x);
  const float unit = unit_for<16 - HEADROOM>(peaks[row.chunk]), scale = 1.f / unit;
  if (row.t % shape.C == 0 && lane_index() == 0) units[row.chunk] = unit;
  Work* to = out.at(row.stream, row.t);
  row.for_each(width, [&](int column, float value) { to[column] = from_float<Work>(value * scale); });
}

// Writes out dv from its operand, whose unit differs for each `slab` of columns, and brings the
// operand to the `common` unit of its chunk.
KERNEL(128)
widen(Shape shape, int slab, Work* operand, Strided<const float, 1> units, const float* common, Strided<Value, 3> dv) {
  const unsigned stream = warp_index() / (shape.N * shape.C), t = warp_index() % (shape.N * shape.C);
  const unsigned chunk = warp_index() / shape.C;
  if (t >= shape.T) return;
  operand += i64(warp_index()) * shape.D;
  Value* to = dv.at(stream / shape.H, t, stream % shape.H);
  const float scale = 1.f / common[chunk];
  for (int first = 0; first < shape.D; first += slab) {
    const float unit = units.at(first / slab)[chunk];
    const int end = min(first + slab, shape.D), column = first + lane_index();
    Work x[8];
    UNROLL for (int j = 0; j < 8; j++) if (column + j * 32 < end) x[j] = operand[column + j * 32];
    UNROLL for (int j = 0; j < 8; j++) if (column + j * 32 < end) {
      to[column + j * 32] = from_float<Value>(to_float(x[j]) * unit);
      if (unit * scale != 1.f) operand[column + j * 32] = from_float<Work>(to_float(x[j]) * (unit * scale));
    }
  }
}
