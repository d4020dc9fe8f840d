// All three block-sparse products (sdd, dsd and dds), in the tiles of mma.cuh.
//
// Blocks are persistent and warp-specialised, with two consumer warpgroups and then one producer.
// They take long tiles first.
// Bound by L2 at low densities, and by the tensor cores' reads of shared memory at high ones.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                            // of the operands
  using Out = PLANNED;                              // of the result
  static constexpr int SHARED_BUDGET = PLANNED;     // bytes of shared memory for a block
  static constexpr int BLOCK = PLANNED;             // the side of a layout's block
  static constexpr int MAX_STRETCH_BITS = PLANNED;  // an accumulator takes 2^this terms
  static constexpr int SLABS = PLANNED;             // of 64 wide lines, for each consumer
  static constexpr int TERMS = PLANNED;            // bfloat16 terms of a value: 3 for float32, or 1
  static constexpr bool WGMMA = PLANNED;           // whether it uses wgmma, and not mma.sync
  static constexpr bool OUT_ALIGNED = PLANNED;     // whether the result's rows are 16-byte aligned
  static constexpr bool OUT_WIDE_MAJOR = PLANNED;  // whether the result's wide side is dense
  static constexpr bool LONG_SUMS = PLANNED;       // whether a sum may be longer than a stretch
  static constexpr bool SDD = PLANNED;             // whether the result is the sparse matrix
  static constexpr bool STRIP_K_MAJOR = PLANNED;   // whether the strip is contiguous along K
  static constexpr bool WIDE_K_MAJOR = PLANNED;    // whether the wide side is contiguous along K
  static constexpr bool TMA = PLANNED;             // whether it loads by TMA, and not cp.async
};

#include "blocksparse/producer.cuh"
#include "blocksparse/stretches.cuh"

EXPORT_SHARED_SIZE(SharedStorage);

// Three warpgroups start with 168 registers a thread, too few for a consumer's accumulators.
constexpr int PRODUCER_REGISTERS = 104;
constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;

// Small blocks leave a k-block's products running during the next, at the price of one stage. So
// does sdd by TMA, as timed.
constexpr int K_BLOCKS_IN_FLIGHT =
    Config::WGMMA && (Config::BLOCK < 64 || (Config::SDD && Config::TMA)) ? 1 : 0;

struct Consumer {
  SharedStorage& shared;
  PipelineState<STAGES>& pipe;
  PipelineState<STAGES> unreleased;  // the oldest stage that this consumer still holds
  int consumer;
  Stretches stretches;

  // The next tile's k-blocks, or -1.
  int wait_for_tile() {
    pipe.consumer_wait();
    return shfl(shared.infos[pipe.stage].k_blocks, 0);
  }

  // Returns what the tile's last stage tells of it.
  TileInfo mainloop(Accumulators& acc, int k_blocks) {
    if constexpr (Config::WGMMA) {
      fence_operand(acc);
    }
    NO_UNROLL
    for (int i = 0; i < k_blocks; i++) {
      pipe.consumer_wait();
      if constexpr (Config::WGMMA && !Config::TMA) {
        fence_async_proxy();
      }
      const unsigned mask = shfl(shared.infos[pipe.stage].mask, 0);
      // A is the wide side, and B the strip.
      multiply(acc, shared.stages[pipe.stage], consumer, mask);
      if constexpr (Config::WGMMA) {
        wgmma_wait<K_BLOCKS_IN_FLIGHT>();
      }
      if (K_BLOCKS_IN_FLIGHT ? i > 0 : i + 1 < k_blocks) {
        unreleased.consumer_release();
      }
      pipe.advance();
      if constexpr (Config::LONG_SUMS) {
        stretches.after_k_block(acc, i + 1, k_blocks);
      }
    }
    if (!k_blocks) {
      pipe.advance();
    }
    const TileInfo info = shared.infos[unreleased.stage];
    if constexpr (Config::WGMMA) {
      wgmma_wait<0>();
      fence_operand(acc);
    }
    unreleased.consumer_release();
    if constexpr (Config::LONG_SUMS) {
      stretches.finish(acc, k_blocks);
    }
    return info;
  }

  void run(const Strided<Config::Out, 4>& out, const Strided<float, 4>& parts, const Entry* entries,
           const Problem& problem) {
    for (int k_blocks = wait_for_tile(); k_blocks >= 0; k_blocks = wait_for_tile()) {
      const int out_block =
          Config::SDD ? fetch_out_block(shared.infos[pipe.stage].task, entries) : 0;
      Accumulators acc = {};
      const TileInfo info = mainloop(acc, k_blocks);
      if (info.bad) {
        fill_with_nan(acc);
      }
      const Task& task = info.task;
      EpilogueStorage& storage = shared.epilogue[consumer];
      if (Config::SDD || task.slot < 0) {
        Epilogue<Config::Out>{out, task.head, task.strip * STRIP, storage, consumer, info, problem}
            .store(acc, out_block);
      } else {
        Epilogue<float>{parts, task.slot, 0, storage, consumer, info, problem}.store(acc,
                                                                                     out_block);
      }
    }
  }
};

// A block's first load waits for its task, and then for that task's entries. So the producers start
// the first of both tables into L2, a line each, while the previous kernel ends.
inline void prefetch_index(const Task* tasks, const Entry* entries, const Problem& problem) {
  const i64 byte = (i64(threadIdx.x % 128) * gridDim.x + blockIdx.x) * 128;
  if (byte < problem.tasks * sizeof(Task)) {
    prefetch_to_l2((const char*)tasks + byte);
  }
  if (byte < problem.entries * sizeof(Entry)) {
    prefetch_to_l2((const char*)entries + byte);
  }
}

KERNEL(128 * (CONSUMERS + 1), 1)
blocksparse_matmul(Strided<Config::Out, 4> out, Strided<float, 4> parts,
                   Strided<const Config::Value, 5> wide, Strided<const Config::Value, 5> strip,
                   TENSOR_MAP wide_map, TENSOR_MAP strip_map, const Task* tasks,
                   const Entry* entries, int* tile_counter, Problem problem, float* stretch_sums) {
  SharedStorage& shared = *(SharedStorage*)aligned_shared;
  if (threadIdx.x == 0) {
    shared.pipeline.init(PRODUCER_ARRIVALS, 4 * CONSUMERS);
  }
  __syncthreads();
  const int warpgroup = warpgroup_id();
  PipelineState<STAGES> pipe = {shared.pipeline};
  pdl_launch_dependents();
  if (warpgroup == CONSUMERS) {
    prefetch_index(tasks, entries, problem);
  }
  if constexpr (Config::TMA) {
    if (threadIdx.x == 32) {
      prefetch_tensor_map(wide_map);
      prefetch_tensor_map(strip_map);
    }
  }
  pdl_wait();

  if (warpgroup == CONSUMERS) {
    if constexpr (Config::WGMMA) {
      setmaxnreg_dec<PRODUCER_REGISTERS>();
    }
    if constexpr (Config::TMA) {
      const TmaLoader loader = {wide_map, strip_map, problem};
      Producer<TmaLoader>{shared, pipe, loader, entries, problem}.run(tasks, tile_counter);
    } else {
      const CpAsyncLoader loader = {wide, strip, problem};
      Producer<CpAsyncLoader>{shared, pipe, loader, entries, problem}.run(tasks, tile_counter);
    }
  } else {
    if constexpr (Config::WGMMA) {
      setmaxnreg_inc<CONSUMER_REGISTERS>();
    }
    Consumer{shared, pipe, pipe, warpgroup, {stretch_sums}}.run(out, parts, entries, problem);
  }
}
