// Carries each state through its sequence's chunks, and writes the readings y.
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
  static constexpr bool SIDE_BY_SIDE = PLANNED;  // whether the chunks are still being prepared
};

#include "delta/hopper/advance.cuh"

KERNEL(THREADS, 1)
gated_delta_sweep(Strided<Element, 3> y, Strided<Config::Target, 4> target,
                  Strided<const Config::Source, 4> source, Strided<const Element, 3> q,
                  Strided<const Element, 3> k, Strided<const Element, 3> v, TENSOR_MAP q_map,
                  TENSOR_MAP k_map, TENSOR_MAP v_map, int by_tma, Prepared prepared, Lists lists,
                  int key_heads, int group) {
  const Inputs inputs = {{q, q_map}, {k, k_map}, {v, v_map}, prepared,
                         lists,      key_heads,  group,      by_tma != 0};
  sweep<FORWARD, Config::READS, Config::SIDE_BY_SIDE>(
      inputs, source, target, {blockIdx.x, gridDim.x},
      [&](Slab& state, Stage& stage, const Job& job, const Chunk& chunk) {
        advance_state<Config::READS, false>(state, stage, job, chunk, y, {});
      });
  if constexpr (Config::SIDE_BY_SIDE) {
    pdl_wait();  // so that no later kernel starts before both have ended
  }
}
