// Paged attention for many query rows a request, on Hopper.
//
// Blocks are persistent and warp-specialised, and take work items in the order of schedule.cu. An
// item is one query tile of one KV head. One producer warpgroup feeds CONSUMERS others.
// Bound by the tensor cores; at a head size of 64 by the softmax, and on the decodes of a mixed
// batch by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Cache = PLANNED;                            // of the keys and values in the cache
  using Query = PLANNED;                            // of the queries and of the result
  using Page = PLANNED;                             // of the page table
  using Sink = PLANNED;                             // of `sinks`
  static constexpr int CONSUMERS = PLANNED;         // warpgroups that multiply
  static constexpr int K_BLOCKS = PLANNED;          // the keys' head size, in 64s
  static constexpr int V_BLOCKS = PLANNED;          // the values' head size, in 64s
  static constexpr int MAX_STRETCH_BITS = PLANNED;  // an accumulator takes 2^this terms
  static constexpr int SHARED_BUDGET = PLANNED;     // bytes of shared memory for a block
  static constexpr int TILE_KEYS = PLANNED;         // keys in a tile
  static constexpr int GROUP = PLANNED;             // as in Heads
  static constexpr int PER_BLOCK = PLANNED;         // the same
  static constexpr int PAGE_SIZE = PLANNED;         // if that is a power of two, and otherwise 0
  static constexpr int E4M3_SPAN = PLANNED;         // elements of such a cache in one copy: 8 or 16
  static constexpr bool INVARIANT = PLANNED;        // whether `batch_invariant` is set
  static constexpr bool MLA = PLANNED;              // whether V is the first columns of K
  static constexpr bool SOFTCAP = PLANNED;          // whether scores have a softcap
  static constexpr bool WHOLE_BLOCKS = PLANNED;     // whether both head sizes are multiples of 64
};

#include "attention/prefill/epilogue.cuh"
#include "attention/prefill/invariant.cuh"
#include "attention/prefill/key_tiles.cuh"
#include "attention/prefill/producer.cuh"
#include "common/attention/mainloop.cuh"

EXPORT_SHARED_SIZE(SharedStorage);

// Of a thread. The producer gives the consumers what it can spare.
constexpr int STARTING_REGISTERS = 512 / (Config::CONSUMERS + 1) / 8 * 8;
constexpr int PRODUCER_REGISTERS =
    FP8_CACHE && Config::CONSUMERS == 2 && Config::V_BLOCKS <= 2 ? 72 : 56;
constexpr int CONSUMER_REGISTERS =
    ((Config::CONSUMERS + 1) * STARTING_REGISTERS - PRODUCER_REGISTERS) / Config::CONSUMERS / 8 * 8;

// `window` is more than any length if there is none. `stretch_sums` is for stretches.cuh.
KERNEL(128 * (Config::CONSUMERS + 1), 1)
paged_prefill(Strided<const Config::Query, 2> q, Strided<const Config::Cache, 3> k_cache,
              Strided<const Config::Cache, 3> v_cache, Strided<const Config::Page, 2> page_table,
              Strided<const Config::Query, 2> widened_keys, Strided<const f16, 2> widened_values,
              Strided<const Config::Sink, 1> sinks, Strided<const float, 2> k_scale,
              Strided<const float, 2> v_scale, Strided<Config::Query, 2> out, Strided<float, 2> lse,
              Strided<float, 2> parts, Strided<float, 2> part_lses, float* stretch_sums,
              WorkQueue* queue, const TileWork* works, Heads given, int page_count, int page_size,
              int window, float scale, float softcap) {
  // Divisions by constants are a short prompt's gain.
  const Heads heads = {given.kv, Config::GROUP, Config::PER_BLOCK, given.key_size,
                       given.value_size};
  SharedStorage& shared = *(SharedStorage*)aligned_shared;
  if (threadIdx.x == 0) {
    init_barriers(shared);
  }
  __syncthreads();
  const int warpgroup = warpgroup_id();
  Pipes pipes(shared);
  pdl_launch_dependents();
  pdl_wait();

  if (warpgroup == Config::CONSUMERS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    const unsigned keys_in_page = Config::PAGE_SIZE ? Config::PAGE_SIZE : page_size;
    const PagedCache cache = {k_cache, v_cache, page_table, page_count, keys_in_page};
    const WidenedCache widened = {widened_keys, widened_values};
    Producer producer = {shared, pipes, q, cache, widened, heads};
    producer.run({heads, queue, works});
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    Mainloop mainloop = {shared, pipes, warpgroup, softcap, {stretch_sums}};
    const Epilogue epilogue = {heads, warpgroup, sinks, out, lse, parts, part_lses};
    while (true) {
      pipes.work.consumer_wait();
      const Work& work = shared.work[pipes.work.stage];
      if (!work.tokens) {
        break;
      }
      const KeyRangeTiles tiles(work, heads, window);
      // A padding request has no keys, and its scales are not read.
      const auto scale_of = [&](const Strided<const float, 2>& scales) {
        return scales.data && tiles.count ? scales(work.request, work.kv_head) : 1.f;
      };
      if constexpr (Config::INVARIANT) {
        InvariantConsumer consumer = {mainloop, work, tiles};
        consumer.run(epilogue, scale * scale_of(k_scale), scale_of(v_scale));
      } else {
        Accumulators acc;
        mainloop.run(acc, tiles, work.tokens * heads.per_block, scale * scale_of(k_scale));
        epilogue.store(acc, work, scale_of(v_scale));
      }
      pipes.work.consumer_release();
    }
  }
}
