// For chunk n and one slab of `width` columns, gathers from the gradient of the chunk's final bank:
// it adds each token's weighted rows to `rhs`, and each row's product with its u to `end_dots`.
// A warp owns one token. Bound by L2.
//
// Macros: those of chunk.cuh; Bank, Operand (types); VEC (columns for a lane).
#include "memory/long_chunks/chunk.cuh"
#include "memory/long_chunks/row_sums.cuh"
#include "memory/long_chunks/scaling.cuh"

// Left to itself, the compiler would give narrow vectors too few registers to keep loads in flight.
constexpr int BLOCKS_PER_SM = VEC < 8 ? 8 : 0;

KERNEL(128, BLOCKS_PER_SM)
gather_gradient(ChunkShape shape, int n, int width, const TokenInfo* tokens,
                const GatherTerm* __restrict__ terms, Strided<const Bank, 2> d_banks,
                Strided<const Operand, 2> u, const float* u_scales, Strided<float, 2> rhs,
                float* rhs_amax, float* end_dots) {
  pdl_wait_then_launch();
  const int lane = lane_id();
  const int t = global_warp_id() % shape.C;
  const unsigned stream = global_warp_id() / shape.C;
  const int column = lane * VEC;
  const bool inside = column < width;
  const i64 chunk = i64(stream) * shape.N + n;
  const i64 first = (chunk * shape.C + t) * WRITES;

  Vec<Operand, VEC> residual;
  residual.load(u.at(stream, t) + column, inside);
  const float u_scale = u_scales[chunk * shape.C + t];
  const int sequence_start = tokens[chunk * shape.C + t].first_in_chunk();
  float sum[VEC] = {};
  UNROLL
  for (int i = 0; i < VEC; i++) {
    if (inside) {
      sum[i] = rhs.at(stream, t)[column + i];
    }
  }
  GatherTerm own_terms[WRITES / 32];
  UNROLL
  for (int i = 0; i < WRITES / 32; i++) {
    own_terms[i] = terms[first + i * 32 + lane];
  }

  UNROLL
  for (int i = 0; i < WRITES / 32; i++) {
    const Bank* row = own_terms[i].row >= 0 ? d_banks.at(stream, own_terms[i].row) : nullptr;
    // The only addition to each address in the launch, so the order is that of the slabs.
    const auto add_dot = [&](int entry, float dot) {
      atomicAdd(end_dots + first + i * 32 + entry, dot * u_scale);
    };
    add_rows_and_dot(sum, row, own_terms[i].weight, inside ? column : 0, residual, add_dot);
  }

  float amax = 0.f;
  UNROLL
  for (int i = 0; i < VEC; i++) {
    if (inside) {
      rhs.at(stream, t)[column + i] = sum[i];
      amax = max_keeping_nan(amax, fabsf(sum[i]));
    }
  }
  raise_amax(rhs_amax + chunk * shape.C, sequence_start, amax);
}
