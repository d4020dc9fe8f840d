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

// An item as its consumers get it. One without lines tells them that none is left.
struct Work {
  int head;
  int first_line, lines;
  int streamed_end;
  int halves;
  int bad;
};

#include "attention/prefill/work.cuh"
#include "common/attention/accumulation.cuh"
#include "common/attention/gradients.cuh"
#include "common/store_rows.cuh"

// As `OwnHeads` in attention/varlen/backward.py.
struct OwnHeads {
  int count;
  int streamed;      // heads that pass by each
  int per_key_head;  // own heads that have the same keys

  int operand_head(int head) const { return Config::OWNS_KEYS ? head / per_key_head : head; }
  int streamed_head(int head, int i) const {
    return Config::OWNS_KEYS ? head * streamed + i : head / per_key_head;
  }
};

struct Producer : Loader {
  const Reach& reach;
  const OwnHeads& heads;
  WorkQueue* queue;
  int next = blockIdx.x;  // item

  Half half_at(const TileWork& tile, int line) const {
    Half half = {line, 0};
    UNROLL
    for (int own = 0; own < OWN_HALVES; own++) {
      const int own_line = tile.token + own * HALF;
      const int distance = Config::OWNS_KEYS ? line - own_line : own_line - line;
      const bool is_reached =
          distance + (HALF - 1) >= reach.nearest && distance - (HALF - 1) <= reach.farthest;
      half.seen_by |= (own * HALF < tile.tokens && is_reached) << own;
    }
    return half;
  }

  void claim() {
    if (lane_id() == 0) {
      next = atomicInc(&queue->next, 1u << 31);
    }
  }

  // The halves go from the last. Strips of keys then start together, and share their queries in L2.
  void load(const TileWork& tile, int head) {
    const int count = ceil_div(unsigned(tile.key_end - tile.key_begin), HALF);
    publish(pipes.work, shared.work,
            Work{head, tile.token, tile.tokens, tile.key_end, count * heads.streamed, tile.bad});
    if (!count) {
      claim();
      return;
    }
    load_own(0, heads.operand_head(head), tile.token);
    for (int i = count - 1; i >= 0; i--) {
      // As late as hides the wait, so that the next item goes to the block that is nearest to done.
      if (i == min(count - 1, 1)) {
        claim();
      }
      const Half half = half_at(tile, tile.key_begin + i * HALF);
      for (int j = 0; j < heads.streamed; j++) {
        load_streamed(0, heads.streamed_head(head, j), half, tile.key_end);
      }
    }
  }

  void run(const TileWork* works) {
    const int tiles = queue->tiles;
    for (; next < tiles * heads.count; next = shfl(next, 0)) {
      const ItemPlace place({heads.count, 1, 1}, tiles, next);
      load(TileWork(works[place.tile]), place.kv_head);
    }
    publish(pipes.work, shared.work, Work{});
    cp_async_wait_all();
  }
};

// TMA has also brought the next document's lines, and even a weight of 0 would not hide a NaN.
// Both consumers may write the same zeros.
inline void clear_lines_from(Operands& streamed, int first) {
  constexpr int PIECES = 8;  // of a line
  NO_UNROLL
  for (int i = first * PIECES + threadIdx.x % 128; i < HALF * PIECES; i += 128) {
    UNROLL
    for (Tile& tile : streamed.tiles) {
      ((float4*)tile.bytes)[i] = {};
    }
  }
  fence_async_proxy();
  sync_warpgroups();
}

// A long item's finished stretches (accumulation.cuh) wait in global memory. Each thread has its
// own words there, so no barrier is needed.
struct Stretches {
  static constexpr int HALVES = MAX_STRETCH / HALF;
  static constexpr int SUMS = 32 * (Config::K_BLOCKS + Config::V_BLOCKS);
  static constexpr int THREADS = 128 * CONSUMERS;

  float* of_blocks;  // [blocks, SUMS, THREADS]

  template <class Sums, class Visit>
  void for_each_sum(Sums& sums, Visit visit) const {
    float* words = of_blocks + blockIdx.x * SUMS * THREADS + threadIdx.x;
    UNROLL
    for (int i = 0; i < 32 * Config::K_BLOCKS * Sums::HAS_FIRST; i++) {
      visit(sums.first[i], words[i * THREADS]);
    }
    UNROLL
    for (int i = 0; i < 32 * Config::V_BLOCKS * Sums::HAS_SECOND; i++) {
      visit(sums.second[i], words[(32 * Config::K_BLOCKS + i) * THREADS]);
    }
  }

  // `run(count)` adds that many more halves to the sums.
  template <class Sums, class Run>
  void add_up(Sums& sums, int halves, Run run) const {
    NO_UNROLL
    for (int done = 0; done < halves; done += HALVES) {
      if (done) {
        for_each_sum(sums, [](float& sum, float& earlier) { earlier = sum, sum = 0.f; });
      }
      run(min(halves - done, HALVES));
      if (done) {
        for_each_sum(sums, [](float& sum, float& earlier) { sum += earlier; });
      }
    }
  }
};

// One of the gradients, `[tokens, own heads, size]`.
struct Output {
  const Strided<Config::Result, 2>& rows;
  int size;

  template <int SUMS>
  void store(const float (&sums)[SUMS], const Work& work, int own_half, float scale) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int line = own_half * HALF + lane_row(half);
      Config::Result* to = line < work.lines ? rows.at(work.first_line + line, work.head) : nullptr;
      store_row(to, sums, half, work.bad ? not_a_number() : scale, size);
    }
  }
};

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
