// Block-scaled FP8 products on Hopper: out = a b^T.
//
// Blocks are persistent and warp-specialised. The first CONSUMERS warpgroups share out a tile.
// After them come two producer warps, and a store warp for each consumer.
// Bound by the bandwidth of shared memory for many tokens, and by reading the weights for few.
#include "common/numeric.cuh"

struct Config {
  using Out = PLANNED;                           // of the result
  using Bias = PLANNED;                          // of the bias
  using GroupIndex = PLANNED;                    // of `grouping`
  static constexpr int SHARED_BUDGET = PLANNED;  // bytes of shared memory for a block
  static constexpr int BLOCK_M = PLANNED;        // tokens in a tile
  static constexpr int BLOCK_N = PLANNED;        // weights in a tile
  static constexpr int MODE = PLANNED;           // a Mode of scheduler.cuh: how rows are grouped
  static constexpr int MULTICAST = PLANNED;      // blocks that share their loads of weights
  static constexpr int SPLIT_K = PLANNED;        // blocks that share a tile's K
  static constexpr bool CONSTANT_WEIGHTS = PLANNED;  // whether no running kernel writes them
  static constexpr bool ACCUMULATE = PLANNED;        // whether it adds to the result
  static constexpr bool GATED = PLANNED;             // whether it applies SwiGLU to gate and up
  static constexpr bool HAS_BIAS = PLANNED;          // whether it adds a bias
  static constexpr bool HAS_RESIDUAL = PLANNED;      // whether it adds a residual
  static constexpr bool SWAP_AB = PLANNED;           // whether weights are the tensor cores' rows
};

#include "gemm/producer.cuh"
#include "gemm/wgrad_mainloop.cuh"

EXPORT_SHARED_SIZE(SharedStorage);

constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int PRODUCER_WARPS = 2;
constexpr int THREADS = 32 * (CONSUMER_WARPS + PRODUCER_WARPS + CONSUMERS);

// Three warpgroups start with 168 registers a thread, too few for wide accumulators and a product.
constexpr bool MOVE_REGISTERS = CONSUMERS == 2 && COLUMNS + WGMMA_N > 192;
constexpr int PRODUCER_REGISTERS = SPLIT_COLUMNS ? 40 : 56;  // its consumers hold two products
constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;

// Where the results go, and what is added to them. GATED has `hidden` in place of `out`.
struct Output {
  const Strided<Config::Out, 2>& out;
  const Strided<const Config::Bias, 1>& bias;
  const Strided<const Config::Out, 1>& residual;
  const Strided<e4m3, 1>& hidden;
  const Strided<float, 2>& hidden_scale;

  template <class Stored>
  void store(Stored& epilogue, const Accumulators& acc, const Tile& tile, int N, int phase) const {
    if constexpr (is_same<Stored, SwigluEpilogue>) {
      epilogue.store(acc, tile, hidden, hidden_scale);
    } else {
      epilogue.store(acc, tile, out, N, phase);
    }
  }
};

// With split-K, the first block of the cluster adds the bias and the residual.
inline void initialise(Accumulators& acc, const Tile& tile, const Output& output, int N) {
  for_each_accumulator(
      acc, [&](float& sum, int, int) { sum = Config::MODE == DENSE ? 0.f : tile.initial; });
  if ((Config::HAS_BIAS || Config::HAS_RESIDUAL) && blockIdx.x % Config::SPLIT_K == 0) {
    for_each_accumulator(acc, [&](float& sum, int half, int column) {
      const int weight = min(tile.weight + (Config::SWAP_AB ? lane_row(half) : column), N - 1);
      const int token =
          min(tile.token + (Config::SWAP_AB ? column : lane_row(half)), tile.token_end - 1);
      sum = Config::HAS_BIAS ? to_float(output.bias(weight)) : 0.f;
      if constexpr (Config::HAS_RESIDUAL) {
        sum += to_float(output.residual.at(token)[weight]);
      }
    });
  }
}

// For ROW_GROUPS: a row is in the group of the tile's first row, or padding, or else bad.
inline void mask_other_groups(Accumulators& acc, const Tile& tile,
                              const Strided<const Config::GroupIndex, 1>& row_groups,
                              const Problem& problem) {
  const auto group_at = [&](int row) { return row_groups(min(tile.token + row, problem.M - 1)); };
  const Config::GroupIndex first = group_at(0);
  const Config::GroupIndex own[2] = {group_at(lane_row(0)), group_at(lane_row(1))};
  if (!in_range(first, problem.G) || own[0] != first || own[1] != first) {
    for_each_accumulator(acc, [&](float& sum, int half, int) {
      const bool is_bad = own[half] != first || first >= problem.G;
      sum = own[half] < 0 ? 0.f : is_bad ? not_a_number() : sum;
    });
  }
}

using ChosenMainloop = Conditional<SPLIT_COLUMNS, WgradMainloop, Mainloop>;

inline void consume(ChosenMainloop mainloop, const Output& output,
                    const Strided<const Config::GroupIndex, 1>& grouping, const Problem& problem) {
  SharedStorage& shared = mainloop.shared;
  pdl_wait();
  if (Config::CONSTANT_WEIGHTS && threadIdx.x == 0) {
    shared.preload.previous_kernel_ended.arrive();
  }
  int phase = 0;
  for (int k_blocks = mainloop.wait_for_tile(); k_blocks >= 0;
       k_blocks = mainloop.wait_for_tile(), phase ^= 1) {
    const Tile tile = shared.tiles[mainloop.pipe.stage];
    Accumulators acc;
    initialise(acc, tile, output, problem.N);
    multiply_tile(mainloop, acc, k_blocks);
    if constexpr (Config::MODE == ROW_GROUPS) {
      mask_other_groups(acc, tile, grouping, problem);
    }
    output.store(shared.epilogue, acc, tile, problem.N, phase);
  }
  shared.epilogue.finish(shared.tiles[mainloop.pipe.stage], phase);
  mainloop.release_stage();
}

// Each block prefetches its first `prefetched_k_blocks` of the weights while the last kernel ends.
// With `leaves_sms_free`, the next kernel does not start early on the SMs that this one leaves.
KERNEL(THREADS, 1)
fp8_gemm(Strided<Config::Out, 2> out, TENSOR_MAP a, TENSOR_MAP b, Strided<const float, 3> a_scale,
         Strided<const float, 3> b_scale, Strided<const Config::Bias, 1> bias,
         Strided<const Config::Out, 1> residual, Strided<e4m3, 1> hidden,
         Strided<float, 2> hidden_scale, Strided<const Config::GroupIndex, 1> grouping,
         Problem problem, int prefetched_k_blocks, int evict_weights_first, int leaves_sms_free) {
  SharedStorage& shared = *(SharedStorage*)aligned_shared;
  const int warp = shfl(threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    // A stage is full after the lane that issues TMA, and every lane that copies scales.
    shared.pipeline.init(1 + 32, CONSUMER_WARPS * Config::MULTICAST);
    shared.epilogue.init();
    if constexpr (Config::CONSTANT_WEIGHTS) {
      shared.preload.init();
    }
  }
  if (!Config::GATED && !leaves_sms_free) {
    pdl_launch_dependents();
  }
  if (threadIdx.x == 32 && problem.K) {
    prefetch_tensor_map(a);
    prefetch_tensor_map(b);
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) {
    cluster_sync();
  }
  PipelineState<STAGES> pipe = {shared.pipeline};
  if (Config::GATED && !leaves_sms_free) {
    // The second product prefetches by the experts' offsets, so it starts once they are final.
    pdl_wait();
    pdl_launch_dependents();
  }

  if (warp >= CONSUMER_WARPS) {
    if constexpr (MOVE_REGISTERS) {
      setmaxnreg_dec<PRODUCER_REGISTERS>();
    }
    if (warp >= CONSUMER_WARPS + PRODUCER_WARPS) {
      shared.epilogue.run_store_warp(warp - CONSUMER_WARPS - PRODUCER_WARPS, out, problem.N);
      return;
    }
    const bool loads_scales = warp % 2;
    const Scheduler scheduler = {problem, grouping};
    Producer producer = {
        shared, pipe, a, b, a_scale, b_scale, problem.N, bool(evict_weights_first), loads_scales};
    if (Config::CONSTANT_WEIGHTS && !loads_scales) {
      producer.preload_weights(scheduler);
    } else if ((Config::MODE == DENSE || Config::MODE == EXPERTS) && prefetched_k_blocks &&
               !loads_scales) {
      producer.prefetch_weights(scheduler, prefetched_k_blocks);
    }
    pdl_wait();
    producer.run(scheduler);
  } else {
    if constexpr (MOVE_REGISTERS) {
      setmaxnreg_inc<CONSUMER_REGISTERS>();
    }
    unsigned rows = wgmma_descriptor(shared.rows);
    unsigned columns = wgmma_descriptor(shared.columns);
    if constexpr (SPLIT_COLUMNS) {
      columns += warp / 4 * SwizzledTile<OWN_COLUMNS>::DESCRIPTOR_STRIDE;
    } else {
      rows += warp / 4 * SwizzledTile<64>::DESCRIPTOR_STRIDE;
    }
    consume({shared, pipe, rows, columns}, {out, bias, residual, hidden, hidden_scale}, grouping,
            problem);
  }
}
