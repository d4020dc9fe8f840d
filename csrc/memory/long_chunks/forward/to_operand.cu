// Converts rows of values to operands of the dense products, with scales (scaling.cuh).
// A warp owns one token. Bound by GPU memory, or by L2 within a sweep.
//
// Macros: those of chunk.cuh; Value (the type given), Operand.
#include "memory/long_chunks/chunk.cuh"
#include "memory/long_chunks/scaling.cuh"

// Bits of float16's range that are left for the triangular solve to grow a value.
constexpr int HEADROOM = 9;

// This warp's token, among `chunks` chunks from chunk n on. One without a bank counts as zeros.
struct TokenRow {
  static constexpr int BATCH = 8;  // loads that a lane has in flight
  unsigned stream;
  unsigned t;
  i64 chunk;
  int first;  // of its sequence, in that chunk
  const Value* values;
  i64 stride;

  TokenRow(const ChunkShape& shape, int n, int chunks, const TokenInfo* tokens,
           const Strided<const Value, 4>& x) {
    stream = global_warp_id() / (chunks * shape.C);
    t = global_warp_id() % (chunks * shape.C);
    chunk = i64(stream) * shape.N + n + t / shape.C;
    const TokenInfo& token = tokens[chunk * shape.C + t % shape.C];
    first = token.first_in_chunk();
    values = token.bank >= 0 ? x.at(stream / shape.H, t, stream % shape.H) : nullptr;
    stride = x.strides[3];
  }

  // Calls visit(column, value) for this lane's columns.
  template <class Visit>
  void for_each(int width, Visit visit) const {
    for (int left = lane_id(); left < width; left += 32 * BATCH) {
      Value x[BATCH] = {};
      UNROLL
      for (int j = 0; j < BATCH; j++) {
        if (values && left + j * 32 < width) {
          x[j] = values[(left + j * 32) * stride];
        }
      }
      UNROLL
      for (int j = 0; j < BATCH; j++) {
        if (left + j * 32 < width) {
          visit(left + j * 32, to_float(x[j]));
        }
      }
    }
  }
};

KERNEL(128)
find_amax(ChunkShape shape, const TokenInfo* tokens, Strided<const Value, 4> x, float* amax) {
  const TokenRow row(shape, 0, shape.N, tokens, x);
  float own = 0.f;
  row.for_each(shape.D, [&](int, float value) { own = max_keeping_nan(own, fabsf(value)); });
  raise_amax(amax + row.chunk * shape.C, row.first, own);
}

// `x` is [B, chunks * C, H, width], and `out` [streams, chunks * C, width].
KERNEL(128)
to_operand(ChunkShape shape, int n, int chunks, int width, const TokenInfo* tokens,
           Strided<const Value, 4> x, const float* amax, Strided<Operand, 2> out, float* scales) {
  pdl_wait_then_launch();
  const TokenRow row(shape, n, chunks, tokens, x);
  const float own_amax = amax[row.chunk * shape.C + row.first];
  const float scale = scale_for<16 - HEADROOM>(own_amax);
  const float reciprocal = reciprocal_of_scale(scale);
  Operand* to = out.at(row.stream, row.t);
  row.for_each(width, [&](int column, float value) {
    to[column] = from_float<Operand>(is_finite(own_amax) ? value * reciprocal : 0.f);
  });
  if (lane_id() == 0) {
    scales[row.chunk * shape.C + row.t % shape.C] = is_finite(own_amax) ? scale : not_a_number();
  }
}
