// The gradients of block-sparse attention on Hopper: the main loop of
// common/attention/gradients.cuh, with a layout as its scheduler (items.cuh).
//
// Blocks are persistent and warp-specialised. Each of two consumer warpgroups owns half of a strip,
// and skips what it does not see. Bound by the tensor cores and their reads of shared memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                         // of the operands
  static constexpr int K_BLOCKS = PLANNED;       // the keys' head size, in 64s
  static constexpr int V_BLOCKS = PLANNED;       // the values' head size, in 64s
  static constexpr int SHARED_BUDGET = PLANNED;  // bytes of shared memory for a block
  static constexpr int BLOCK = PLANNED;          // the side of a layout's block
  static constexpr bool OWNS_KEYS = PLANNED;     // whether it finds dK and dV, and not dQ
  static constexpr bool SOFTCAP = PLANNED;       // whether scores have a softcap
};

#include "blocksparse/attention/producer.cuh"

struct PassStorage {};
constexpr int HELPER_WARPS = 0;

#include "common/attention/gradients.cuh"
#include "common/store_rows.cuh"

static_assert(OWN_HALVES * HALF == STRIP);

struct Producer : Loader {
  const Pass& sizes;
  const Lengths& lengths;
  int group;

  void load(const Item& item, const EntryRange* ranges, const Entry* entries) {
    bool is_bad = false;
    const auto halves_of = [&](int i) {
      const EntryRange range = item.range(sizes, ranges, i);
      is_bad |= range.begin < 0;
      return Halves<Config::OWNS_KEYS>(entries, range, sizes, lengths, item.strip);
    };
    int count = 0;
    for (int i = 0; i < sizes.streamed_heads; i++) {
      count += halves_of(i).count_seen(is_bad);
    }
    publish(pipes.work, shared.work, Work{item.z, item.head, item.strip, item.slot, count, is_bad});
    if (!count) {
      return;
    }
    load_own(item.z, item.head, item.strip * STRIP);
    for (int i = 0; i < sizes.streamed_heads; i++) {
      const int head = Config::OWNS_KEYS ? item.head * group + i : item.head / group;
      halves_of(i).for_each_seen(
          [&](Half half) { load_streamed(item.z, head, half, lengths.streamed); });
    }
  }
};

template <int SUMS>
void store_gradient(const float (&gradient)[SUMS], const Strided<Config::Value, 3>& out,
                    const Strided<float, 2>& shares, const Work& work, const Lengths& lengths,
                    int consumer, float scale) {
  scale = work.bad ? not_a_number() : scale;
  UNROLL
  for (int half = 0; half < 2; half++) {
    const int in_strip = consumer * HALF + lane_row(half);
    const int line = work.strip * STRIP + in_strip;
    if (work.slot < 0) {
      Config::Value* to = line < lengths.own ? out.at(work.z, work.head, line) : nullptr;
      store_row(to, gradient, half, scale, lengths.size);
    } else {
      store_row(shares.at(work.slot, in_strip), gradient, half, scale, lengths.size);
    }
  }
}

// The gradients are those of the own operands: dK and dV, or dQ alone.
KERNEL(128 * (CONSUMERS + 1), 1)
blocksparse_attention_backward(TENSOR_MAP q, TENSOR_MAP d_out, TENSOR_MAP k, TENSOR_MAP v,
                               BatchSteps q_steps, BatchSteps d_out_steps, BatchSteps k_steps,
                               BatchSteps v_steps, Strided<const float, 3> statistics,
                               Strided<Config::Value, 3> first_gradient,
                               Strided<Config::Value, 3> second_gradient,
                               Strided<float, 2> first_shares, Strided<float, 2> second_shares,
                               ItemQueue* queue, const Item* items, const EntryRange* ranges,
                               const Entry* entries, Pass sizes, Lengths lengths, Reach reach,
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

  if (warpgroup == CONSUMERS) {
    move_registers<true>();
    if (threadIdx.x % 128 < 32) {
      const Side queries = {q, d_out, q_steps, d_out_steps};
      const Side keys = {k, v, k_steps, v_steps};
      Producer producer = {{shared, pipes, queries, keys, statistics}, sizes, lengths, group};
      for_each_item(queue, items, [&](const Item& item) { producer.load(item, ranges, entries); });
      publish(pipes.work, shared.work, Work{0, -1});
      cp_async_wait_all();
    }
  } else {
    move_registers<false>();
    while (true) {
      pipes.work.consumer_wait();
      const Work& work = shared.work[pipes.work.stage];
      if (work.head < 0) {
        break;
      }
      const int first_line = shfl(work.strip * STRIP + warpgroup * HALF, 0);
      Consumer consumer = {shared, pipes, reach, warpgroup, first_line, scale};
      consumer.load_statistics(statistics, work.z, work.head, lengths.own);
      Gradients<true, Config::OWNS_KEYS> sums;
      if (const int halves = shfl(work.halves, 0)) {
        consumer.take_own();
        consumer.run(sums, halves, lengths.streamed, [](int) {});
        consumer.release_own();
      }
      store_gradient(sums.first, first_gradient, first_shares, work, lengths, warpgroup, scale);
      if constexpr (Config::OWNS_KEYS) {
        store_gradient(sums.second, second_gradient, second_shares, work, lengths, warpgroup, 1.f);
      }
      pipes.work.consumer_release();
    }
  }
}
