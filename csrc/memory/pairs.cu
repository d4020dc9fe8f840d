// Builds a chunk's matrices from the pairs of entries that share a slot:
//   A[t, j] = sum over slots of k[t] * decay(j -> t) * beta[j] k[j], for j < t
//   B[t, j] = the same with q[t], for j <= t
// and the terms with which each token gathers from the chunk's starting bank. For the backward,
// which gives `spans`, the terms are of its writes alone, and gather from the final bank's gradient.
// One warp sums one row in shared memory, in a fixed order. Bound by the latency of the write
// lists; the work grows with the square of a slot's entries, until they have decayed.
// Macros: those of plan.cuh; Work (the type of matrix operands).
#include "memory/plan.cuh"

constexpr int FEW = 6;  // up to this many earlier writes are followed by the entry's own lane
// Writes that have decayed below this are lost in the rounding of Work, even a chunk's worth of them.
constexpr float NEGLIGIBLE = sizeof(Work) == 2 ? 0x1p-32f : 0x1p-48f;

// `visit(n, slot, position, weight, reach)` sees each entry.
template <class Visit>
void sum_pairs(float* row, int entries, const int* slots, const Weights* weights, const int* positions,
               const Reach* reaches, const Write* writes, Visit visit) {
  const int lane = lane_index();
  for (int n = lane; n < entries; n += 32) {
    const int slot = slots[n], position = positions[n];
    const float weight = weights[n].weight;
    const Reach reach = slot < 0 ? Reach{} : reaches[position];
    const int count = reach.end - reach.begin, few = count <= FEW ? count : 0;
    Write own[FEW];
    UNROLL for (int m = 0; m < FEW; m++) own[m] = m < few ? writes[reach.begin + m] : Write{-1};
    visit(n, slot, position, weight, reach);

    UNROLL for (int m = 0; m < FEW; m++) {
      if (!ballot(m < few)) break;
      // Lanes that meet at one token add in lane order.
      const int rivals = __popc(__match_any_sync(ALL_LANES, own[m].token) & lanes_below());
      const int turn = m < few ? rivals : -1;
      const float term = weight * own[m].weight * reach.log.decay_since(own[m].log);
      for (int now = 0; ballot(turn >= now); now++) {
        if (turn == now) row[own[m].token] += term;
        __syncwarp();
      }
    }
    // The whole warp follows a long run, whose tokens are distinct.
    for (unsigned todo = ballot(count > FEW); todo; todo &= todo - 1) {
      const int owner = __ffs(todo) - 1, end = from_lane(reach.end, owner);
      const float scale = from_lane(weight, owner);
      const Log log = {from_lane(reach.log.high, owner), from_lane(reach.log.low, owner)};
      const int begin = from_lane(reach.begin, owner);
      float decay = 1.f;  // of the earliest write so far
      for (int top = end - 1; top >= begin && from_lane(decay, 31) >= NEGLIGIBLE; top -= 128) {
        Write write[4];
        UNROLL for (int j = 0; j < 4; j++) write[j] = writes[max(top - lane - j * 32, begin)];
        UNROLL for (int j = 0; j < 4; j++) {
          decay = log.decay_since(write[j].log);
          if (top - lane - j * 32 >= begin) row[write[j].token] += scale * write[j].weight * decay;
        }
      }
      __syncwarp();
    }
  }
}

// Rows are written up to the end of their diagonal block of 128. B is stored in `b_units[chunk]`.
KERNEL(128, 10)
pairs(Shape shape, const Token* __restrict__ tokens, const int* __restrict__ slots, const Weights* __restrict__ weights,
      const int* __restrict__ positions, const Reach* __restrict__ reaches, const Write* __restrict__ writes,
      const int* __restrict__ latest, const Span* __restrict__ spans, const float* bounds, Term* __restrict__ terms,
      Work* A, Work* B, float* b_units) {
  const int lane = lane_index();
  const unsigned block = blockIdx.x % (shape.C * 2 / WARPS);
  const bool reads = block % 2;
  const int t = shape.C - 1 - (block / 2 * WARPS + threadIdx.x / 32), width = (t / 128 + 1) * 128;
  const i64 chunk = blockIdx.x / (shape.C * 2 / WARPS), index = chunk * shape.C + t, at = index * E + reads * WRITES;
  float* row = (float*)dynamic_shared + threadIdx.x / 32 * shape.C;
  for (int j = lane * 4; j < width; j += 128) *(float4*)(row + j) = {};
  __syncwarp();

  const Token token = tokens[index];
  reaches += chunk * shape.entries(), writes += chunk * shape.entries();
  const auto list_term = [&](int n, int slot, int position, float weight, const Reach& reach) {
    if (!spans) {
      const int version = slot < 0 ? -1 : version_before(latest, shape, chunk, token, slot);
      terms[at + n] = {slot < 0 ? NOWHERE : version < 0 ? slot : ~version, weight * reach.log.decay()};
    } else if (!reads) {
      const bool leaves = slot >= 0 && token.end > shape.C;
      const float until_end = leaves ? spans[chunk * shape.entries() + position].until_end : 0.f;
      terms[index * WRITES + n] = {leaves ? slot : NOWHERE, token.beta * weight * until_end};
    }
  };
  sum_pairs(row, reads ? READS : WRITES, slots + at, weights + at, positions + at, reaches, writes, list_term);

  const float unit = reads ? unit_for<15>(bounds[chunk * 2] * bounds[chunk * 2 + 1]) : 1.f, scale = 1.f / unit;
  if (reads && t == 0 && lane == 0) b_units[chunk] = unit;
  for (int j = lane * 4; j < width; j += 128) {
    const float4 sums = *(float4*)(row + j);
    const float scaled[] = {sums.x * scale, sums.y * scale, sums.z * scale, sums.w * scale};
    Vec<Work, 4>::store((reads ? B : A) + index * shape.C + j, scaled);
  }
}
