// Gathers from the bank as it stands at the start of chunk n:
//   rhs = v - (what the writes retrieve)        y = (what the reads retrieve)
// A warp owns one token and one slab of LANES * VEC columns. Slabs vary slower than tokens, so a
// slab's rows come from GPU memory once and from L2 after that. Bound by L2.
//
// Macros: those of chunk.cuh and slot_map.cuh; Value (a type); VEC (columns for a lane); LANES (for
// a row).
#include "memory/compact/slot_map.cuh"
#include "memory/long_chunks/chunk.cuh"
#include "memory/long_chunks/row_sums.cuh"
#include "memory/long_chunks/scaling.cuh"

using Reduce = ReduceScatter<VEC, LANES>;
constexpr int KEPT = Reduce::KEPT;

// With few entries, a warp's fixed costs matter more than how many of its loads are in flight.
constexpr int BLOCKS_PER_SM = ENTRIES <= 64 ? 8 : 5;

KERNEL(128, BLOCKS_PER_SM)
gather(ChunkShape shape, int n, const TokenInfo* __restrict__ tokens,
       const GatherTerm* __restrict__ terms, Strided<const Bank, 3> banks,
       Strided<const Bank, 2> versions, Strided<const Value, 4> v, Strided<Value, 3> y,
       Strided<float, 2> rhs, float* rhs_amax, SlotMap map) {
  pdl_wait_then_launch();
  const int lane = lane_id();
  const int slabs = ceil_div(shape.D, LANES * VEC);
  const unsigned slab = global_warp_id() / shape.C;
  const unsigned stream = slab / slabs;
  const int t = global_warp_id() % shape.C;
  const int b = stream / shape.H;
  const int h = stream % shape.H;
  const int position = n * shape.C + t;
  const int first_column = slab % slabs * LANES * VEC;
  const int column = first_column + lane % LANES * VEC;
  const int own_column = column + Reduce::first();  // of the KEPT that this lane ends with
  const bool inside = column < shape.D;
  const i64 chunk = i64(stream) * shape.N + n;
  const i64 index = chunk * shape.C + t;

  const TokenInfo token = tokens[index];
  GatherTerm own_terms[ENTRIES / 32];
  UNROLL
  for (int i = 0; i < ENTRIES / 32; i++) {
    own_terms[i] = terms[index * ENTRIES + i * 32 + lane];
  }
  Value values[KEPT] = {};
  UNROLL
  for (int i = 0; i < KEPT; i++) {
    if (inside && position < shape.T) {
      values[i] = v(b, position, h, own_column + i);
    }
  }

  const auto retrieve = [&](float (&sum)[VEC], int first_entry, int end_entry) {
    UNROLL
    for (int i = first_entry / 32; i < end_entry / 32; i++) {
      const int row = own_terms[i].row;
      const Bank* from = row == NO_ROW ? nullptr
                         : row < 0     ? versions.at(stream, ~row) + first_column
                                       : map.row(banks, token.bank, h, row) + first_column;
      add_rows<LANES>(sum, from, own_terms[i].weight, inside ? column - first_column : 0);
    }
    Reduce::run(sum);
  };
  float retrieved[VEC] = {};
  float residual[KEPT];
  retrieve(retrieved, 0, WRITES);
  UNROLL
  for (int j = 0; j < KEPT; j++) {
    residual[j] = token.bank < 0 || !inside ? 0.f : to_float(values[j]) - retrieved[j];
  }
  float reading[VEC] = {};
  retrieve(reading, WRITES, ENTRIES);

  // What is not finite shows in y alone: from rhs, the products would spread it over the chunk.
  // With no reads there is no y, so it goes by the sequence's scale to all that the chunk writes.
  float amax = 0.f;
  UNROLL
  for (int j = 0; j < KEPT; j++) {
    reading[j] += token.fill;
    if (!is_finite(residual[j])) {
      residual[j] = 0.f;
      reading[j] = not_a_number();
    }
    amax = fmaxf(amax, fabsf(residual[j]));
    if (!READS && token.bank >= 0 && !is_finite(reading[j])) {
      amax = -minus_infinity();
    }
  }
  if (inside) {
    UNROLL
    for (int j = 0; j < KEPT; j++) {
      rhs.at(stream, t)[own_column + j] = residual[j];
    }
    if (READS && position < shape.T) {
      Vec<Value, KEPT>::store(y.at(b, position, h) + own_column, reading);
    }
  }
  raise_amax(rhs_amax + chunk * shape.C, token.first_in_chunk(), amax);
}
