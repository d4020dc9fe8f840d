// Copies the sparse inputs into one dense layout, leaving out padding and bad values, so that no
// later stage meets a stride, a dtype or an index out of range. One warp for each token.
// Macros: those of plan.cuh; WriteSlot, Key, Beta, Gate, ReadSlot, Query (input types).
#include "memory/plan.cuh"

constexpr float LOWEST_LOG = -128.f;  // decays to zero in float32, and keeps sums of g finite

// `bounds[chunk]` gets the largest |beta * k| and the largest sum of a token's |q|.
KERNEL(128)
admit(Shape shape, int W, int R, int first_token, Strided<const WriteSlot, 4> k_idx, Strided<const Key, 4> k,
      Strided<const Beta, 3> beta, Strided<const Gate, 4> g, Strided<const ReadSlot, 4> q_idx,
      Strided<const Query, 4> q, const Place* places, int row_length, Token* tokens, int* slots, Weights* weights,
      float* bounds) {
  const int lane = lane_index();
  const unsigned index = warp_index(), stream = index / (shape.N * shape.C), local = index % (shape.N * shape.C);
  const int b = stream / shape.H, h = stream % shape.H, t = first_token + local;
  const Place place = local < shape.T ? places[i64(b) * row_length + t] : Place{PADDING, t, t + 1};
  const int start = t - local % shape.C;
  Token token = {place.home, place.begin - start, place.end - start, 0.f, filler(place.home)};

  int slot[E / 32];
  Weights weight[E / 32] = {};
  bool bad_write = false, bad_read = false, ascending = true;
  // Padding is read too, and unused places repeat the last entry, so that no load waits for a branch.
  const int from = min(t, first_token + shape.T - 1);
  const float rate = to_float(beta(b, from, h));
  i64 given[E / 32];
  UNROLL for (int i = 0; i < E / 32; i++) {
    const int w = min(i * 32 + lane, W - 1), r = min(i * 32 + lane - WRITES, R - 1);
    if (i < WRITES / 32)
      given[i] = k_idx(b, from, h, w), weight[i] = {to_float(k(b, from, h, w)), to_float(g(b, from, h, w))};
    else given[i] = q_idx(b, from, h, r), weight[i].weight = to_float(q(b, from, h, r));
  }
  if (place.home >= 0) token.beta = rate;
  UNROLL for (int i = 0; i < E / 32; i++) {
    const bool is_write = i < WRITES / 32, outside = u64(given[i]) >= shape.S;
    const int n = i * 32 + lane - (is_write ? 0 : WRITES);
    const int before = is_write ? from_lane(int(lane == 31 ? given[at_least(i - 1, 0)] : given[i]), lane - 1) : 0;
    slot[i] = given[i];
    if (place.home < 0 || n >= (is_write ? W : R)) {
      slot[i] = -1, weight[i] = {};
    } else if (is_write) {
      if (weight[i].log_decay < LOWEST_LOG) weight[i].log_decay = LOWEST_LOG;
      bad_write |= outside || !is_finite(token.beta * weight[i].weight) || !is_finite(weight[i].log_decay);
      ascending &= n == 0 || before < slot[i];
    } else {
      bad_read |= outside || !is_finite(weight[i].weight);
    }
  }
  if (ballot(!ascending))  // only then can a write slot be repeated
    for (int n = 0; n < W; n++) {
      const int other = k_idx(b, t, h, n);
      UNROLL for (int i = 0; i < WRITES / 32; i++) bad_write |= slot[i] == other && i * 32 + lane != n;
    }
  bad_write = ballot(bad_write), bad_read = ballot(bad_read);
  if (bad_write) token.home = INVALID, token.beta = 0.f;
  if (bad_write || bad_read) token.fill = not_a_number();

  float largest_key = 0.f, query_sum = 0.f;
  UNROLL for (int i = 0; i < E / 32; i++) {
    const bool is_write = i < WRITES / 32;
    if (bad_write || (bad_read && !is_write)) slot[i] = -1, weight[i] = {};
    if (is_write) largest_key = fmaxf(largest_key, fabsf(token.beta * weight[i].weight));
    else query_sum += fabsf(weight[i].weight);
    slots[i64(index) * E + i * 32 + lane] = slot[i];
    weights[i64(index) * E + i * 32 + lane] = weight[i];
  }
  fold<1, 1>(&query_sum);
  raise_peak(bounds + index / shape.C * 2, largest_key);
  __syncthreads();
  raise_peak(bounds + index / shape.C * 2 + 1, query_sum);
  if (lane == 0) tokens[index] = token;
}
