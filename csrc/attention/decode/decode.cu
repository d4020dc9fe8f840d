// Paged attention for a few query tokens a request, with GQA or MLA.
//
// Blocks are persistent and warp-specialised. Each works through its worker's segments
// (scheduler.cuh) for one KV head, so a key is read once for all of that head's queries. One
// producer warpgroup feeds CONSUMERS others.
// Bound by GPU memory; past about 64 rows, by the tensor cores' reads of shared memory.
#include "common/numeric.cuh"

struct Config {
  using Cache = PLANNED;                            // of the keys and values in the cache
  using Query = PLANNED;                            // of the queries and of the result
  using Page = PLANNED;                             // of the page table
  using Sink = PLANNED;                             // of `sinks`
  using Length = PLANNED;                           // of `seq_lens`
  using PageOffset = PLANNED;                       // of the offsets into a flat page table
  using QueryOffset = PLANNED;                      // of `cu_seqlens_q`
  static constexpr int BLOCKS_PER_SM = PLANNED;     // that share an SM
  static constexpr int CONSUMERS = PLANNED;         // warpgroups that multiply
  static constexpr int COPY_BYTES = PLANNED;        // of one cp.async: 8 if a cache is misaligned
  static constexpr int K_BLOCKS = PLANNED;          // the keys' head size, in 64s
  static constexpr int V_BLOCKS = PLANNED;          // the values' head size, in 64s
  static constexpr int MAX_STRETCH_BITS = PLANNED;  // an accumulator takes 2^this terms
  static constexpr int ROWS = PLANNED;              // of a query tile
  static constexpr int SHARED_BUDGET = PLANNED;     // bytes of shared memory for a block
  static constexpr int LEAST_SHARED = PLANNED;      // bytes with which no further block fits an SM
  static constexpr int STAGES = PLANNED;            // of the pipeline
  static constexpr bool INVARIANT = PLANNED;        // whether `batch_invariant` is set
  static constexpr bool MLA = PLANNED;              // whether V is the first columns of K
  static constexpr bool SPLIT_KV = PLANNED;         // whether blocks may share a request's keys
  static constexpr bool WGMMA = PLANNED;            // whether it uses wgmma, and not mma.sync
};

#include "attention/decode/epilogue.cuh"
#include "attention/decode/prefetch.cuh"
#include "attention/decode/producer.cuh"

static_assert(sizeof(SharedStorage) <= Config::SHARED_BUDGET,
              "attention/tiles.py chose too many stages");

// Under PDL, a call's blocks are placed while those of the call before still run. If they were
// small enough, an SM that came free early would take too many of them, and others none.
EXPORT_SHARED_SIZE(char[const_max(sizeof(SharedStorage), Config::LEAST_SHARED)]);

// Three warpgroups start with 168 registers a thread, too few for a consumer's accumulators.
constexpr bool MOVE_REGISTERS = Config::WGMMA && Config::CONSUMERS == 2;
constexpr int PRODUCER_REGISTERS = 72;
constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;

KERNEL(128 * (Config::CONSUMERS + 1), Config::BLOCKS_PER_SM)
paged_decode(Strided<const Config::Query, 2> q, Strided<const Config::Cache, 3> k_cache,
             Strided<const Config::Cache, 3> v_cache, Strided<const Config::Page, 2> page_table,
             Strided<const Config::Length, 1> lengths,
             Strided<const Config::PageOffset, 1> page_offsets,
             Strided<const Config::QueryOffset, 1> query_offsets,
             Strided<const Config::Sink, 1> sinks, Strided<const float, 2> k_scale,
             Strided<const float, 2> v_scale, Strided<Config::Query, 2> out, Strided<float, 2> lse,
             Strided<float, 3> parts, Strided<float, 3> part_softmaxes, Splits* token_splits,
             float* totals, Batch batch, PartSlots slots, Heads heads, int page_count, float scale,
             float softcap) {
  SharedStorage& shared = *(SharedStorage*)aligned_shared;
  if (threadIdx.x == 0) {
    shared.pipeline.init(/*producer threads*/ 128, /*consumer warps*/ 4 * Config::CONSUMERS);
  }
  __syncthreads();
  const BlockPlace place(heads);
  const int warpgroup = warpgroup_id();
  PipelineState<Config::STAGES> pipe = {shared.pipeline};
  Scheduler scheduler = {{batch, lengths, page_offsets, query_offsets}, slots};
  pdl_launch_dependents();
  if (warpgroup == 0) {
    prefetch_short_request(scheduler, place, heads, k_cache, v_cache, page_table, page_count);
  }
  pdl_wait();
  scheduler.start(place.worker);

  if (warpgroup == Config::CONSUMERS) {
    if constexpr (MOVE_REGISTERS) {
      setmaxnreg_dec<PRODUCER_REGISTERS>();
    }
    Producer producer = {shared, pipe,       k_cache,         v_cache,      page_table,
                         heads,  page_count, batch.page_size, place.kv_head};
    scheduler.for_each_segment([&](const Segment& segment) { producer.load(segment); });
    cp_async_wait_all();
  } else {
    if constexpr (MOVE_REGISTERS) {
      setmaxnreg_inc<CONSUMER_REGISTERS>();
    }
    Mainloop mainloop = {shared, pipe, scheduler, heads, place, warpgroup, softcap};
    Epilogue epilogue = {shared, heads, place,          warpgroup,    sinks, out,
                         lse,    parts, part_softmaxes, token_splits, totals};
    scheduler.for_each_segment([&](const Segment& segment) {
      // A padding request has no keys, and its queries and scales are not read.
      float score_scale = scale;
      float value_scale = 1.f;
      if (segment.key_begin < segment.key_end) {
        mainloop.load_queries(segment, q);
        if (k_scale.data) {
          score_scale *= k_scale(segment.request, place.kv_head);
        }
        if (v_scale.data) {
          value_scale = v_scale(segment.request, place.kv_head);
        }
        mainloop.wait_for_queries();
      }
      segment.for_each_stretch([&](const Stretch& stretch) {
        Accumulators acc;
        mainloop.run(acc, segment, stretch, score_scale);
        epilogue.store(acc, segment, stretch, value_scale);
      });
    });
  }
}
