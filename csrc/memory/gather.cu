// Weighted sums of bank rows, one warp for each token and slab of columns. Slabs vary slower than
// tokens, so a slab's rows come from GPU memory once and from L2 after that. Bound by L2.
// Macros: those of plan.cuh; Bank, Value, Work; VEC (columns for a lane); LANES (lanes for a row).
#include "memory/rows.cuh"

#ifdef Value
// For chunk n, from its starting bank: rhs = v - (what the writes retrieve), y = (what is read).
// A value that is not finite shows in y alone: in rhs, the products would spread it over the chunk.
KERNEL(128, 6)
gather(Shape shape, int n, const Token* __restrict__ tokens, const Term* __restrict__ terms,
       Strided<const Bank, 3> bank, Strided<const Bank, 2> versions, Strided<const Value, 4> v, Strided<Value, 3> y,
       Strided<float, 2> rhs, float* peaks) {
  follow_previous_kernel();
  constexpr int KEPT = FOLDED<VEC, LANES>;
  const int lane = lane_index(), slabs = (shape.D - 1) / (LANES * VEC) + 1;
  const unsigned slab = warp_index() / shape.C, stream = slab / slabs;
  const int t = warp_index() % shape.C, b = stream / shape.H, h = stream % shape.H, position = n * shape.C + t;
  const int column = (slab % slabs * LANES + lane % LANES) * VEC, own = column + fold_start<VEC, LANES>();
  const bool inside = column < shape.D;
  const i64 chunk = i64(stream) * shape.N + n, index = chunk * shape.C + t;

  const Token token = tokens[index];
  Term term[E / 32];
  UNROLL for (int i = 0; i < E / 32; i++) term[i] = terms[index * E + i * 32 + lane];
  Value given[KEPT] = {};
  UNROLL for (int i = 0; i < KEPT; i++) if (inside && position < shape.T) given[i] = v(b, position, h, own + i);

  float left[KEPT], peak = 0.f, sum[VEC] = {};
  UNROLL for (int i = 0; i < E / 32; i++) {
    const int row = term[i].row;
    const Bank* from = row == NOWHERE ? nullptr : row < 0 ? versions.at(stream, ~row) : bank.at(token.home, h, row);
    add_rows<LANES>(sum, from, term[i].weight, column, inside, [](int, auto*) {});
    if (i + 1 == WRITES / 32) {
      fold<VEC, LANES>(sum);
      UNROLL for (int j = 0; j < KEPT; j++) left[j] = token.home < 0 ? 0.f : to_float(given[j]) - sum[j];
      UNROLL for (int j = 0; j < VEC; j++) sum[j] = 0.f;
    }
  }
  fold<VEC, LANES>(sum);
  UNROLL for (int j = 0; j < KEPT; j++) {
    sum[j] += token.fill;
    if (!is_finite(left[j])) left[j] = 0.f, sum[j] = not_a_number();
    peak = fmaxf(peak, fabsf(left[j]));
  }
  if (inside) {
    UNROLL for (int j = 0; j < KEPT; j++) rhs.at(stream, t)[own + j] = left[j];
    if (position < shape.T) Vec<Value, KEPT>::store(y.at(b, position, h) + own, sum);
  }
  raise_peak(peaks + chunk, peak);
}

#else
// For chunk n and one slab of `width` columns, from the gradient of the chunk's final bank: adds
// each token's weighted rows to `rhs`, and each row's product with the token's u to `dots`.
KERNEL(128)
gather_gradient(Shape shape, int n, int width, const Term* __restrict__ terms, Strided<const Bank, 2> d_bank,
                Strided<const Work, 2> u, const float* u_units, Strided<float, 2> rhs, float* peaks, float* dots) {
  follow_previous_kernel();
  const int lane = lane_index(), t = warp_index() % shape.C, column = lane * VEC;
  const unsigned stream = warp_index() / shape.C;
  const bool inside = column < width;
  const i64 chunk = i64(stream) * shape.N + n, at = (chunk * shape.C + t) * WRITES;
  Vec<Work, VEC> residual;
  residual.load(u.at(stream, t) + column, inside);
  const float unit = u_units[chunk];
  float sum[VEC] = {}, peak = 0.f;
  UNROLL for (int i = 0; i < VEC; i++) if (inside) sum[i] = rhs.at(stream, t)[column + i];

  Term term[WRITES / 32];
  UNROLL for (int i = 0; i < WRITES / 32; i++) term[i] = terms[at + i * 32 + lane];
  UNROLL for (int i = 0; i < WRITES / 32; i++) {
    const bool used = term[i].row >= 0;
    const Bank* row = used ? d_bank.at(stream, term[i].row) : nullptr;
    // The only addition to each address in the launch, so the order is that of the slabs.
    add_rows_and_dot(sum, row, term[i].weight, column, inside, residual,
                     [&](int entry, float dot) { atomicAdd(dots + at + i * 32 + entry, dot * unit); });
  }
  UNROLL for (int i = 0; i < VEC; i++) {
    if (inside) rhs.at(stream, t)[column + i] = sum[i];
    peak = fmaxf(peak, fabsf(sum[i]));
  }
  raise_peak(peaks + chunk, peak);
}
#endif
