// Block-sparse attention on Hopper: the main loop of paged prefill, with a layout as its scheduler.
//
// Blocks are persistent and warp-specialised, and take items (items.cuh) in the order of
// schedule.cu. Each of two consumer warpgroups owns half of a strip of queries. A tile of keys is
// any two halves (producer.cuh) that either consumer sees. Bound by the tensor cores.
#include "common/numeric.cuh"

struct Config {
  using Cache = PLANNED;                            // of the keys and values
  using Query = PLANNED;                            // of the queries and of the result
  static constexpr int CONSUMERS = PLANNED;         // warpgroups that multiply
  static constexpr int K_BLOCKS = PLANNED;          // the keys' head size, in 64s
  static constexpr int V_BLOCKS = PLANNED;          // the values' head size, in 64s
  static constexpr int MAX_STRETCH_BITS = PLANNED;  // an accumulator takes 2^this terms
  static constexpr int SHARED_BUDGET = PLANNED;     // bytes of shared memory for a block
  static constexpr int TILE_KEYS = PLANNED;         // keys in a tile
  static constexpr int BLOCK = PLANNED;             // the side of a layout's block
  static constexpr bool MLA = PLANNED;              // whether V is the first columns of K
  static constexpr bool SOFTCAP = PLANNED;          // whether scores have a softcap
};

#include "blocksparse/attention/producer.cuh"

// A tile's halves outlive its stage of K, so they have a longer ring of their own.
constexpr int RING = 8;
struct ProducerStorage {
  alignas(16) Half ring[RING][2];
};
constexpr int WORK_READING_PRODUCER_WARPS = 0;
constexpr int PRODUCER_ARRIVALS = 1;
constexpr bool KEEPS_TOTALS = false;

#include "common/attention/mainloop.cuh"
#include "common/store_rows.cuh"

static_assert(Config::TILE_KEYS == 2 * HALF && Config::CONSUMERS == 2 && STAGES + 2 < RING);
EXPORT_SHARED_SIZE(SharedStorage);

constexpr int HALF_BYTES = Config::K_BLOCKS * HALF * 128;
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;

// An item's tiles of keys, as one consumer sees them.
struct LayoutTiles {
  const ProducerStorage& storage;
  const Lengths& lengths;
  int consumer;
  int first_query;      // of the strip
  unsigned first_tile;  // among all of this block's
  int count;

  Half half(int tile, int i) const { return storage.ring[(first_tile + tile) % RING][i]; }

  bool sees(const Half& half) const { return half.seen_by >> consumer & 1; }

  // The end of the keys that a query sees.
  int key_end(int query) const {
    return lengths.causal ? min(query + 1, lengths.streamed) : lengths.streamed;
  }

  bool needs_mask(int tile) const {
    const Half a = half(tile, 0), b = half(tile, 1);
    return !sees(a) || !sees(b) ||
           max(a.line, b.line) + HALF > key_end(first_query + consumer * HALF);
  }

  unsigned visible_keys(int tile, int row) const {
    unsigned seen = 0;
    UNROLL
    for (int i = 0; i < 2; i++) {
      const Half own = half(tile, i);
      const int keys = sees(own) ? min(key_end(first_query + row) - own.line, HALF) : 0;
      seen |= keys_before(keys) << i * HALF / 4;
    }
    return seen;
  }

  static constexpr bool starts_short() { return false; }

  // A half that is not seen may hold anything, and is not multiplied.
  unsigned live_halves(int tile) const {
    return shfl(sees(half(tile, 0)) | sees(half(tile, 1)) << 1, 0);
  }
};

struct Operands {
  const TensorMap &q, &k, &v;
  BatchSteps q_steps, k_steps, v_steps;
  int group;
};

struct Producer {
  SharedStorage& shared;
  Pipes& pipes;
  const Operands& x;
  const Lengths& lengths;
  unsigned tile = 0;

  void load_queries(const Item& item) {
    pipes.q.producer_acquire();
    if (elect_one()) {
      arrive_expect_bytes(pipes.q.full(), 2 * HALF_BYTES);
      for (int i = 0; i < 2; i++) {
        load_half<Config::K_BLOCKS>(shared.q[i], 0, x.q, item.strip * STRIP + i * HALF,
                                    x.q_steps.batch(item.z, item.head), pipes.q.full(),
                                    /*evict_first=*/true);
      }
    }
    pipes.q.advance();
  }

  template <class Pipe>
  void fill_stage(Pipe& pipe, KeyTile* tiles, const TensorMap& map, int batch, Half a, Half b) {
    pipe.producer_acquire();
    if (elect_one()) {
      arrive_expect_bytes(pipe.full(), b.seen_by ? 2 * HALF_BYTES : HALF_BYTES);
      load_half<Config::K_BLOCKS>(tiles, 0, map, a.line, batch, pipe.full());
      if (b.seen_by) {
        load_half<Config::K_BLOCKS>(tiles, HALF, map, b.line, batch, pipe.full());
      }
    }
    pipe.advance();
  }

  void load_tile(const Item& item, Half a, Half b) {
    if (elect_one()) {
      shared.producer.ring[tile % RING][0] = a;
      shared.producer.ring[tile % RING][1] = b;
    }
    tile++;
    const int kv_head = item.head / x.group;
    fill_stage(pipes.k, shared.k[pipes.k.stage], x.k, x.k_steps.batch(item.z, kv_head), a, b);
    fill_stage(pipes.v, shared.values(pipes.v.stage), x.v, x.v_steps.batch(item.z, kv_head), a, b);
  }

  void load(const Item& item, const Pass& sizes, const EntryRange* ranges, const Entry* entries) {
    const EntryRange range = item.range(sizes, ranges, 0);
    const Halves<false> halves(entries, range, sizes, lengths, item.strip);
    bool is_bad = range.begin < 0;
    const int count = halves.count_seen(is_bad);
    publish(pipes.work, shared.work, Work{item.z, item.head, item.strip, item.slot, count, is_bad});
    if (count) {
      load_queries(item);
    }
    Half waiting = {};
    halves.for_each_seen([&](Half half) {
      if (waiting.seen_by) {
        load_tile(item, waiting, half);
      }
      waiting = waiting.seen_by ? Half{} : half;
    });
    if (waiting.seen_by) {
      load_tile(item, waiting, {});
    }
  }
};

struct Epilogue {
  const Strided<Config::Query, 3>& out;
  const Strided<float, 3>& lse;
  const Strided<float, 2>& shares;
  const Strided<float, 2>& share_lses;
  const Lengths& lengths;

  void store(Accumulators& acc, const Work& work, int consumer) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int in_strip = consumer * HALF + lane_row(half);
      const int row = work.strip * STRIP + in_strip;
      float sum = acc.softmax[half].sum + shfl_xor(acc.softmax[half].sum, 1);
      sum += shfl_xor(sum, 2);
      sum = work.bad ? not_a_number() : sum;
      const float scale = sum == 0.f ? 0.f : 1.f / sum;
      if (work.slot < 0) {
        Config::Query* to = row < lengths.own ? out.at(work.z, work.head, row) : nullptr;
        store_row(to, acc.out, half, scale, lengths.size);
      } else {
        store_row(shares.at(work.slot, in_strip), acc.out, half, scale, lengths.size);
      }
      if (row < lengths.own && lane_id() % 4 == 0) {
        float& to = work.slot < 0 ? lse(work.z, work.head, row) : share_lses(work.slot, in_strip);
        to = (acc.softmax[half].maximum + fast_log2(sum)) * LN_2;
      }
    }
  }
};

// `stretch_sums` is for common/attention/stretches.cuh.
KERNEL(128 * (Config::CONSUMERS + 1), 1)
blocksparse_attention(TENSOR_MAP q, TENSOR_MAP k, TENSOR_MAP v, BatchSteps q_steps,
                      BatchSteps k_steps, BatchSteps v_steps, Strided<Config::Query, 3> out,
                      Strided<float, 3> lse, Strided<float, 2> shares, Strided<float, 2> share_lses,
                      float* stretch_sums, ItemQueue* queue, const Item* items,
                      const EntryRange* ranges, const Entry* entries, Pass sizes, Lengths lengths,
                      int group, float scale) {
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
    if (threadIdx.x % 128 < 32) {
      const Operands operands = {q, k, v, q_steps, k_steps, v_steps, group};
      Producer producer = {shared, pipes, operands, lengths};
      for_each_item(queue, items,
                    [&](const Item& item) { producer.load(item, sizes, ranges, entries); });
      publish(pipes.work, shared.work, Work{0, -1});
    }
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    Mainloop mainloop = {shared, pipes, warpgroup, 0.f, {stretch_sums}};
    const Epilogue epilogue = {out, lse, shares, share_lses, lengths};
    for (unsigned first_tile = 0;;) {
      pipes.work.consumer_wait();
      const Work& work = shared.work[pipes.work.stage];
      if (work.head < 0) {
        break;
      }
      const int count = shfl(ceil_div(work.halves, 2), 0);
      const LayoutTiles tiles = {shared.producer,    lengths,    warpgroup,
                                 work.strip * STRIP, first_tile, count};
      Accumulators acc;
      mainloop.run(acc, tiles, STRIP, scale);
      epilogue.store(acc, work, warpgroup);
      pipes.work.consumer_release();
      first_tile += count;
    }
  }
}
