// Leaves the two trails that the gradients need. Half of the blocks carry the states forward again,
// and the others carry their gradients back. Neither needs the other, so one long sequence keeps
// twice as many SMs at work. The bounds are those of sweep.cu.
#include "common/numeric.cuh"

struct Config {
  using Element = PLANNED;                       // of the tokens
  using State = PLANNED;                         // of the first states, and of their gradients
  using FinalGradient = PLANNED;                 // of the gradients of the last states
  static constexpr int K = PLANNED;              // the size of a key
  static constexpr int V = PLANNED;              // the size of a value
  static constexpr int CONSUMERS = PLANNED;      // warpgroups, each with a slab of the state
  static constexpr int SHARED_BUDGET = PLANNED;  // in bytes
};

#include "delta/hopper/advance.cuh"

KERNEL(THREADS, 1)
gated_delta_trails(Trail forward, Trail backward, Strided<Config::State, 4> d_initial,
                   Strided<const Config::State, 4> initial,
                   Strided<const Config::FinalGradient, 4> d_final, Strided<const Element, 3> q,
                   Strided<const Element, 3> k, Strided<const Element, 3> v,
                   Strided<const Element, 3> dy, TENSOR_MAP q_map, TENSOR_MAP k_map,
                   TENSOR_MAP v_map, TENSOR_MAP dy_map, int by_tma, Prepared prepared, Lists lists,
                   int key_heads, int group) {
  const auto with_values = [&](const Input& values) {
    return Inputs{{q, q_map}, {k, k_map}, values, prepared, lists, key_heads, group, by_tma != 0};
  };
  // Going back takes longer, so those blocks start first.
  if (const unsigned half = gridDim.x / 2; blockIdx.x < half) {
    sweep<BACKWARD, true, false>(
        with_values({dy, dy_map}), d_final, d_initial, {blockIdx.x, half},
        [&](Slab& d_state, Stage& stage, const Job& job, const Chunk& chunk) {
          advance_gradient(d_state, stage, job, chunk, backward);
        });
  } else {
    sweep<FORWARD, false, false>(
        with_values({v, v_map}), initial, Strided<float, 4>{}, {blockIdx.x - half, half},
        [&](Slab& state, Stage& stage, const Job& job, const Chunk& chunk) {
          advance_state<false, true>(state, stage, job, chunk, {}, forward);
        });
  }
}
