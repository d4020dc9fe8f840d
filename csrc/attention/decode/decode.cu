// Paged attention for a few query tokens a request, with GQA or MLA.
//
// Blocks are persistent and warp-specialised. Each works through its worker's segments
// (scheduler.cuh) for one KV head, so a key is read once for all of that head's queries. One
// producer warpgroup feeds CONSUMERS others.
// Bound by GPU memory; past about 64 rows, by the tensor cores' reads of shared memory.
//
// Macros: those of producer.cuh; BLOCKS_PER_SM; SHARED_BUDGET (bytes for each block).
#include "attention/decode/epilogue.cuh"
#include "attention/decode/prefetch.cuh"
#include "attention/decode/producer.cuh"

static_assert(sizeof(SharedStorage) <= SHARED_BUDGET, "attention/tiles.py chose too many stages");
EXPORT_SHARED_SIZE(SharedStorage);

// Three warpgroups start with 168 registers a thread, too few for a consumer's accumulators.
constexpr bool MOVE_REGISTERS = WGMMA && CONSUMERS == 2;
constexpr int PRODUCER_REGISTERS = 72;
constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;

KERNEL(128 * (CONSUMERS + 1), BLOCKS_PER_SM)
paged_decode(Strided<const Query, 2> q, Strided<const Cache, 3> k_cache,
             Strided<const Cache, 3> v_cache, Strided<const Page, 2> page_table,
             Strided<const Length, 1> lengths, Strided<const PageOffset, 1> page_offsets,
             Strided<const QueryOffset, 1> query_offsets, Strided<const Sink, 1> sinks,
             Strided<const float, 2> k_scale, Strided<const float, 2> v_scale,
             Strided<Query, 2> out, Strided<float, 2> lse, Strided<float, 3> parts,
             Strided<float, 3> part_softmaxes, Splits* token_splits, float* totals, Batch batch,
             PartSlots slots, Heads heads, int page_count, float scale, float softcap) {
  SharedStorage& shared = *(SharedStorage*)aligned_shared;
  if (threadIdx.x == 0) {
    shared.pipeline.init(/*producer threads*/ 128, /*consumer warps*/ 4 * CONSUMERS);
  }
  __syncthreads();
  const BlockPlace place(heads);
  const int warpgroup = warpgroup_id();
  PipelineState<STAGES> pipe = {shared.pipeline};
  Scheduler scheduler = {{batch, lengths, page_offsets, query_offsets}, slots};
  pdl_launch_dependents();
  if (warpgroup == 0) {
    prefetch_short_request(scheduler, place, heads, k_cache, v_cache, page_table, page_count);
  }
  pdl_wait();
  scheduler.start(place.worker);

  if (warpgroup == CONSUMERS) {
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
