// Carries each state through its sequence's chunks. It writes either the readings y, or the trail
// that the gradients need. sweep.cuh says who owns what.
// One long sequence is bound by the latency of a chunk's products, and a batch by memory bandwidth.
#include "common/numeric.cuh"

struct Config {
  using Element = PLANNED;                       // of the tokens
  using Source = PLANNED;                        // of the states that sequences start from
  using Target = PLANNED;                        // of those that they end with
  static constexpr int K = PLANNED;              // the size of a key
  static constexpr int V = PLANNED;              // the size of a value
  static constexpr int CONSUMERS = PLANNED;      // warpgroups, each with a slab of the state
  static constexpr int SHARED_BUDGET = PLANNED;  // in bytes
  static constexpr bool READS = PLANNED;         // whether it writes y
};

#include "delta/hopper/sweep.cuh"

// `values` is v.
KERNEL(THREADS, 1)
gated_delta_sweep(Strided<Element, 3> y, Trail trail, Strided<Config::Target, 4> target,
                  Strided<const Config::Source, 4> source, Strided<const Element, 3> q,
                  Strided<const Element, 3> k, Strided<const Element, 3> values, TENSOR_MAP q_map,
                  TENSOR_MAP k_map, TENSOR_MAP values_map, int by_tma, Prepared prepared,
                  Lists lists, int key_heads, int group) {
  constexpr bool READS = Config::READS;
  const bool leaves_trail = !READS && trail.values.data;
  const auto advance = [&](Slab& state, Stage& stage, Tile& own_values, const Job& job,
                           const Chunk& chunk) {
    // What the keys and queries read from the chunk's first state.
    Sums keyed, readings;
    Operand rounded[Slab::ROUNDED];
    state.read(rounded, [&](int first) {
      begin_products(rounded);
      state.multiply_keys(keyed, rounded, stage.k, first);
      if constexpr (READS) {
        state.multiply_keys(readings, rounded, stage.q, first);
      }
    });
    if (leaves_trail && !chunk.is_first) {
      state.leave_in(trail, job, chunk.begin);
    }
    const Operand wanted = Operand::load_transposed(own_values);
    finish_products<READS>(keyed);

    // Each token's miss: first against that state, and then with the chunk's earlier writes.
    Operand first_misses = Operand::of(
        [&](int i) { return wanted[i] - at_column(stage.weights[READ], i) * keyed[i]; });
    Sums& misses = keyed;
    begin_products(first_misses, misses);
    multiply_by_inverse<TRANSPOSED>(misses, first_misses, stage);
    // Any sooner, and ptxas would wait for the queries' products as well as the keys'.
    state.scale(stage.weights[CARRY][0]);
    if constexpr (READS) {
      finish_products<1>(readings, rounded);
      UNROLL
      for (int i = 0; i < 32; i++) {
        readings[i] *= at_column(stage.weights[QUERY], i);
      }
    }
    finish_products(misses, first_misses);

    Operand rounded_misses = Operand::rounded(misses);
    Operand writes =
        Operand::of([&](int i) { return misses[i] * at_column(stage.weights[WRITE], i); });
    if constexpr (READS) {
      begin_products(rounded_misses, readings, writes, state.tiles);
      multiply<TRANSPOSED>(readings, rounded_misses, stage.triangles[READINGS]);
      wgmma_commit();
      state.add(writes, stage.k);
      finish_products<1>(readings, rounded_misses);
      hand_over(y, Operand::rounded(readings), stage, job, chunk);
    } else {
      begin_products(writes, state.tiles);
      state.add(writes, stage.k);
      if (leaves_trail) {
        hand_over(trail.values, rounded_misses, stage, job, chunk);
      }
    }
    finish_products(state.tiles, writes);
  };
  const Inputs inputs = {{q, q_map}, {k, k_map}, {values, values_map},
                         prepared,   group,      by_tma != 0};
  sweep<false, READS>(inputs, source, target, lists, key_heads * group, advance);
}
