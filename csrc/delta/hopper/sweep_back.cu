// Carries the gradient of each state through its sequence's chunks, from the last. Its trail has
// the gradient of v. It mirrors sweep.cu, and has the same bounds.
#include "common/numeric.cuh"

struct Config {
  using Element = PLANNED;                       // of the tokens
  using Source = PLANNED;                        // of the states that sequences start from
  using Target = PLANNED;                        // of those that they end with
  static constexpr int K = PLANNED;              // the size of a key
  static constexpr int V = PLANNED;              // the size of a value
  static constexpr int CONSUMERS = PLANNED;      // warpgroups, each with a slab of the state
  static constexpr int SHARED_BUDGET = PLANNED;  // in bytes
};

#include "delta/hopper/sweep.cuh"

// `values` is dy.
KERNEL(THREADS, 1)
gated_delta_sweep_back(Trail trail, Strided<Config::Target, 4> target,
                       Strided<const Config::Source, 4> source, Strided<const Element, 3> q,
                       Strided<const Element, 3> k, Strided<const Element, 3> values,
                       TENSOR_MAP q_map, TENSOR_MAP k_map, TENSOR_MAP values_map, int by_tma,
                       Prepared prepared, Lists lists, int key_heads, int group) {
  const auto advance = [&](Slab& d_state, Stage& stage, Tile& own_values, const Job& job,
                           const Chunk& chunk) {
    // A miss reaches the chunk's last state, and the readings of the chunk's later tokens.
    Sums d_misses;
    Operand rounded[Slab::ROUNDED];
    d_state.read(rounded, [&](int first) {
      begin_products(rounded);
      d_state.multiply_keys(d_misses, rounded, stage.k, first);
    });
    if (!chunk.is_last) {
      d_state.leave_in(trail, job, chunk.begin + CHUNK);
    }
    Operand d_readings = Operand::load_transposed(own_values);
    finish_products(d_misses, rounded);
    UNROLL
    for (int i = 0; i < 32; i++) {
      d_misses[i] *= at_column(stage.weights[WRITE], i);
    }
    begin_products(d_misses, d_readings);
    multiply<AS_IS>(d_misses, d_readings, stage.triangles[READINGS]);
    wgmma_commit();
    d_state.scale(stage.weights[CARRY][0]);
    finish_products(d_misses, d_readings);

    // The queries and the keys both read the chunk's first state.
    Operand rounded_misses = Operand::rounded(d_misses);
    Sums& dv = d_misses;
    begin_products(rounded_misses, dv);
    multiply_by_inverse<AS_IS>(dv, rounded_misses, stage);
    Operand by_queries =
        Operand::of([&](int i) { return d_readings[i] * at_column(stage.weights[QUERY], i); });
    begin_products(by_queries, d_state.tiles);
    d_state.add(by_queries, stage.q);
    finish_products<1>(dv, rounded_misses);
    Operand by_keys =
        Operand::of([&](int i) { return dv[i] * -at_column(stage.weights[READ], i); });
    begin_products(by_keys);
    d_state.add(by_keys, stage.k);
    hand_over(trail.values, Operand::rounded(dv), stage, job, chunk);
    finish_products(d_state.tiles, by_queries, by_keys);
  };
  const Inputs inputs = {{q, q_map}, {k, k_map}, {values, values_map},
                         prepared,   group,      by_tma != 0};
  sweep<true, true>(inputs, source, target, lists, key_heads * group, advance);
}
