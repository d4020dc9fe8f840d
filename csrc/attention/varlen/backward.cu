// The gradients of varlen_attention on Hopper: the main loop of common/attention/gradients.cuh,
// over the tiles of list_tiles.cu.
//
// Blocks are persistent and warp-specialised. An item is one strip of one own head.
// Bound by the tensor cores and their reads of shared memory, and in a short window by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                            // of the operands
  using Result = PLANNED;                           // of the gradients
  static constexpr int K_BLOCKS = PLANNED;          // the keys' head size, in 64s
  static constexpr int V_BLOCKS = PLANNED;          // the values' head size, in 64s
  static constexpr int MAX_STRETCH_BITS = PLANNED;  // an accumulator takes 2^this terms
  static constexpr int SHARED_BUDGET = PLANNED;     // bytes of shared memory for a block
  static constexpr bool OWNS_KEYS = PLANNED;        // whether it finds dK and dV, and not dQ
  static constexpr bool SOFTCAP = PLANNED;          // whether scores have a softcap
};

#include "attention/varlen/work.cuh"

struct PassStorage {};
constexpr int HELPER_WARPS = 0;

#include "attention/varlen/strips.cuh"

// The gradients are those of the own operands: dK and dV, or dQ alone.
KERNEL(128 * (CONSUMERS + 1), 1)
varlen_attention_backward(TENSOR_MAP q, TENSOR_MAP d_out, TENSOR_MAP k, TENSOR_MAP v,
                          BatchSteps q_steps, BatchSteps d_out_steps, BatchSteps k_steps,
                          BatchSteps v_steps, Strided<const float, 3> statistics,
                          Strided<Config::Result, 2> first_gradient,
                          Strided<Config::Result, 2> second_gradient, float* stretch_sums,
                          WorkQueue* queue, const TileWork* works, OwnHeads heads, Reach reach,
                          int key_size, int value_size, float scale, float softcap) {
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
      Producer{{shared, pipes, queries, keys, statistics}, reach, heads, queue}.run(works);
    }
    return;
  }

  move_registers<false>();
  const int own_half = WIDE ? 0 : warpgroup;
  const auto consume = [&](auto sums, const Work& work) {
    const int first_line = shfl(work.first_line + own_half * HALF, 0);
    Consumer consumer = {shared, pipes, reach, own_half, first_line, scale, softcap};
    if (const int halves = shfl(work.halves, 0)) {
      const int end = shfl(work.streamed_end, 0);
      consumer.load_statistics(statistics, 0, work.head, work.first_line + work.lines);
      consumer.take_own();
      Stretches{stretch_sums}.add_up(sums, halves, [&](int count) {
        consumer.run(sums, count, end, [&](int line) {
          if (end - line < HALF) {
            clear_lines_from(shared.streamed[pipes.streamed.stage], end - line);
          }
        });
      });
      consumer.release_own();
    }
    if constexpr (decltype(sums)::HAS_FIRST) {
      Output{first_gradient, key_size}.store(sums.first, work, own_half, scale);
    }
    if constexpr (decltype(sums)::HAS_SECOND) {
      Output{second_gradient, value_size}.store(sums.second, work, own_half, 1.f);
    }
  };
  while (true) {
    pipes.work.consumer_wait();
    const Work& work = shared.work[pipes.work.stage];
    if (!work.lines) {
      break;
    }
    if constexpr (!(WIDE && Config::OWNS_KEYS)) {
      consume(Gradients<true, Config::OWNS_KEYS>{}, work);
    } else if (warpgroup == 0) {
      consume(Gradients<true, false>{}, work);
    } else {
      consume(Gradients<false, true>{}, work);
    }
    pipes.work.consumer_release();
  }
}
