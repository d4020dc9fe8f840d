// Adds up the slabs' shares of the gradients of k, q, g and beta. It skips padding.
// A warp owns one token of one head. Bound by GPU memory.
//
// Macros: those that Chunking and SlabSums read; Key, Query, Gate, Beta (types).
#include "memory/short_chunks/slab_sums.cuh"

// All are [B, T, H], and all but beta have one more dimension.
struct Gradients {
  Strided<Key, 3> k;
  Strided<Query, 3> q;
  Strided<Gate, 3> g;
  Strided<Beta, 3> beta;
  int W, R;
};

// This lane's sums of a table with COUNT floats for each token: numbers lane, lane + 32, and so on.
template <int COUNT>
struct LaneSums {
  float x[ceil_div(COUNT, 32)] = {};

  void add(const float* table, i64 token) {
    UNROLL
    for (int i = 0; i < ceil_div(COUNT, 32); i++) {
      x[i] += table[token * COUNT + min(i * 32 + lane_id(), COUNT - 1)];
    }
  }

  // Stores `count` of them, from number FIRST on.
  template <int FIRST, class T>
  void store(T* to, int count) const {
    UNROLL
    for (int i = FIRST / 32; i < ceil_div(COUNT, 32); i++) {
      if (i * 32 + lane_id() - FIRST < count) {
        to[i * 32 + lane_id() - FIRST] = from_float<T>(x[i]);
      }
    }
  }
};

KERNEL(128)
sum_slabs(Shape shape, const Sequence* sequences, int slabs, SlabSums sums, Gradients out) {
  const unsigned h = global_warp_id() % shape.H;
  const unsigned t = global_warp_id() / shape.H % shape.T;
  const unsigned b = global_warp_id() / shape.H / shape.T;
  if (b >= shape.B || sequence_at(sequences, shape, b, t).bank < 0) {
    return;
  }
  LaneSums<ENTRIES> d_weights;
  LaneSums<SlabSums::DECAYS> d_decays;
  LaneSums<1> d_beta;
  UNROLL_BY(2)
  for (int slab = 0; slab < slabs; slab++) {
    const i64 token = ((i64(slab) * shape.H + h) * shape.B + b) * shape.T + t;
    d_weights.add(sums.d_weights, token);
    d_decays.add(sums.d_decays, token);
    d_beta.add(sums.d_betas, token);
  }
  d_weights.store<0>(out.k.at(b, t, h), out.W);
  d_weights.store<WRITES>(out.q.at(b, t, h), out.R);
  d_decays.store<0>(out.g.at(b, t, h), min(out.W, SlabSums::DECAYS));
  d_beta.store<0>(out.beta.at(b, t, h), 1);
}
