// All the gradients of long causal documents in one pass on Hopper, by five products and not seven.
//
// It is the keys' pass of backward.cu, in which each step also finds its strip's share of dQ. The
// strips add their shares in global memory, in float32, and strictly from the document's first
// strip on. So the bits repeat. The strip on the diagonal is the last, and writes dQ itself.
// A strip waits only for one that was claimed before it, so none can wait for ever.
//
// A consumer finds half of a share's columns, from the dS of both consumers. It does so one step
// late, so that neither waits for the other. Bound by the tensor cores' reads of shared memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                            // of the operands, and of dQ
  using Result = PLANNED;                           // of dK and dV
  static constexpr int MAX_STRETCH_BITS = PLANNED;  // an accumulator takes 2^this terms
  static constexpr int SHARED_BUDGET = PLANNED;     // bytes of shared memory for a block
  static constexpr bool SOFTCAP = PLANNED;          // whether scores have a softcap
  static constexpr int K_BLOCKS = 2, V_BLOCKS = 2;  // the heads' sizes, in 64s
  static constexpr bool OWNS_KEYS = true;
};

#include "attention/varlen/work.cuh"
#include "common/pipeline.cuh"

constexpr int SCORE_STAGES = 3, TURN_STAGES = 4;

// A step's turn goes round: one helper warp waits for it, the consumers add, and another passes it
// on.
struct PassStorage {
  SwizzledTile<64> scores[SCORE_STAGES][2];  // each consumer's dS, with a row for each key
  Pipeline<SCORE_STAGES> score_pipeline;
  Pipeline<TURN_STAGES> turn_pipeline;
  Mbarrier added[TURN_STAGES];
};
constexpr int HELPER_WARPS = 2;

#include "attention/varlen/strips.cuh"

// What one step adds to: 64 queries of one head.
struct Target {
  int line, head;

  // The steps go as `Producer::load` has them.
  static Target first_of(const Work& work, const OwnHeads& heads) {
    const int halves = ceil_div(unsigned(work.streamed_end - work.first_line), HALF);
    return {work.first_line + (halves - 1) * HALF, work.head * heads.streamed};
  }

  void advance(const Work& work, const OwnHeads& heads) {
    if (++head == (work.head + 1) * heads.streamed) {
      *this = {line - HALF, head - heads.streamed};
    }
  }

  // Among all the targets. A document's last may be partial, so each document moves them on by one.
  i64 number(const Work& work, const OwnHeads& heads) const {
    return i64(unsigned(line) / HALF + work.document) * (heads.count * heads.streamed) + head;
  }

  bool is_on_diagonal(const Work& work) const { return line < work.first_line + OWN_HALVES * HALF; }
};

// How many strips of the document add before this one.
inline int rank_of(const Work& work) {
  return unsigned(work.first_line - work.document_begin) / (OWN_HALVES * HALF);
}

// A helper warp calls `visit(work, the count of the strips that have added)` for every step.
template <class Visit>
void for_each_step(SharedStorage& shared, Pipes& pipes, const OwnHeads& heads, int* counts,
                   Visit visit) {
  while (true) {
    pipes.work.consumer_wait();
    const Work& work = shared.work[pipes.work.stage];
    if (!work.lines) {
      return;
    }
    Target target = Target::first_of(work, heads);
    for (int i = 0; i < work.halves; i++, target.advance(work, heads)) {
      visit(work, counts + target.number(work, heads));
    }
    pipes.work.consumer_release();
  }
}

// A consumer's part in the shares of dQ.
struct QueryShares {
  using Share = float[HALF / 2];

  SharedStorage& shared;
  const OwnHeads& heads;
  float* sums;  // [targets, 2 consumers, 8, 128 threads, 4], as the threads hold them
  const Strided<Config::Value, 2>& dq;
  int size;
  float scale;
  int consumer;
  PipelineState<SCORE_STAGES> written{shared.pass.score_pipeline}, read{shared.pass.score_pipeline};
  PipelineState<TURN_STAGES> turns{shared.pass.turn_pipeline};

  void publish(const Fragments& ds) {
    written.producer_acquire();
    Tile& tile = shared.pass.scores[written.stage][consumer];
    const int row = int(threadIdx.x % 128) / 32 * 16 + lane_id() % 16;
    UNROLL
    for (int k = 0; k < HALF / 16; k++) {
      stmatrix<false>(tile.at(row, k * 32 + lane_id() / 16 * 16), ds[k]);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane_id() == 0) {
      written.full().arrive();
    }
    written.advance();
  }

  // From the oldest dS that is not yet used.
  void start(Share& share) {
    const unsigned scores = wgmma_descriptor(shared.pass.scores[read.stage]);
    const unsigned keys = wgmma_descriptor(shared.own[0][0][0] + consumer);
    fence_operand(share);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < OWN_HALVES * HALF / 16; k++) {
      const unsigned down = k % 4 * DOWN_ROWS;
      // A is dS, and B the keys.
      wgmma<Config::Value, true, true>(share, scores + k / 4 * Tile::DESCRIPTOR_STRIDE + down,
                                       keys + k / 4 * (sizeof(Operands) / 16) + down, k > 0);
    }
    wgmma_commit();
  }

  // The rows from `end` on are not the document's.
  void store(const Share& sum, Target target, int end, float factor) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int line = target.line + lane_row(half), column = 64 * consumer;
      store_row(line < end ? dq.at(line, target.head) + column : nullptr, sum, half, factor,
                size - column);
    }
  }

  void add(Share& share, const Work& work, Target target) {
    read.consumer_release();
    float* own = sums + (target.number(work, heads) * CONSUMERS + consumer) * HALF * 64 +
                 threadIdx.x % 128 * 4;
    const bool is_first = rank_of(work) == 0;
    turns.consumer_wait();
    if (target.is_on_diagonal(work)) {
      UNROLL
      for (int i = 0; i < HALF / 2; i += 4) {
        Vec<float, 4> earlier;
        earlier.load_streaming(own + i * 128, !is_first);
        UNROLL
        for (int j = 0; j < 4; j++) {
          share[i + j] += earlier[j];
        }
      }
      store(share, target, work.streamed_end, scale);
    } else if (is_first) {
      UNROLL
      for (int i = 0; i < HALF / 2; i += 4) {
        Vec<float, 4>::store(own + i * 128, share + i);
      }
    } else {
      UNROLL
      for (int i = 0; i < HALF / 2; i += 4) {
        add_four_floats(own + i * 128, share + i);
      }
    }
    __syncwarp();
    if (lane_id() == 0) {
      shared.pass.added[turns.stage].arrive();
    }
    turns.advance();
  }

  void fill_padding(const Work& work) const {
    const Share zeros = {};
    for (int i = 0; i < OWN_HALVES * heads.streamed; i++) {
      const Target target = {work.first_line + i % OWN_HALVES * HALF,
                             work.head * heads.streamed + i / OWN_HALVES};
      store(zeros, target, work.first_line + work.lines, work.bad ? not_a_number() : 0.f);
    }
  }
};

// A consumer's steps through one item. It skips none, since the other needs its dS.
struct Steps {
  Consumer& consumer;
  QueryShares& shares;
  const Work& work;
  Target target = Target::first_of(work, shares.heads);
  Target last = {-1};  // whose share is still to be found, unless its line is negative

  void take(Gradients<true, true>& sums) {
    auto& pipe = consumer.pipes.streamed;
    pipe.consumer_wait();
    const int line = shfl(target.line, 0), end = shfl(work.streamed_end, 0);
    if (end - line < HALF) {
      clear_lines_from(consumer.shared.streamed[pipe.stage], end - line);
    }
    Scores p, ds;
    Fragments p_fragments, ds_fragments;
    consumer.find_weights<true>(p, ds, line, end);
    round_to_operand(p_fragments, p);
    round_to_operand(ds_fragments, ds);

    // In the first step the share is of anything, and is dropped. A branch would stall the
    // products.
    QueryShares::Share share;
    const bool has_last = shfl(last.line, 0) >= 0;
    if (has_last) {
      shares.read.consumer_wait();
    }
    shares.start(share);
    consumer.start_gradient(sums.second, p_fragments, 1);
    consumer.start_gradient(sums.first, ds_fragments, 0);
    shares.publish(ds_fragments);
    wgmma_wait<2>();
    fence_operand(share);
    if (has_last) {
      shares.add(share, work, last);
    }
    last = target;
    target.advance(work, shares.heads);
    wgmma_wait<0>();
    fence_operand(sums.first);
    fence_operand(sums.second);
    pipe.consumer_release();
  }

  void finish() {
    QueryShares::Share share;
    shares.read.consumer_wait();
    shares.start(share);
    wgmma_wait<0>();
    fence_operand(share);
    shares.add(share, work, last);
  }
};

// `counts` has a zero for each target.
KERNEL(128 * (CONSUMERS + 1), 1)
varlen_attention_one_pass(TENSOR_MAP q, TENSOR_MAP d_out, TENSOR_MAP k, TENSOR_MAP v,
                          BatchSteps q_steps, BatchSteps d_out_steps, BatchSteps k_steps,
                          BatchSteps v_steps, Strided<const float, 3> statistics,
                          Strided<Config::Result, 2> first_gradient,
                          Strided<Config::Result, 2> second_gradient, Strided<Config::Value, 2> dq,
                          float* query_sums, int* counts, float* stretch_sums, WorkQueue* queue,
                          const TileWork* works, OwnHeads heads, Reach reach, int key_size,
                          int value_size, float scale, float softcap) {
  SharedStorage& shared = *(SharedStorage*)aligned_shared;
  if (threadIdx.x == 0) {
    init_barriers(shared);
    shared.pass.score_pipeline.init(4 * CONSUMERS, 4 * CONSUMERS);
    shared.pass.turn_pipeline.init(1, 1);
    for (Mbarrier& barrier : shared.pass.added) {
      barrier.init(4 * CONSUMERS);
    }
  }
  __syncthreads();
  const int warpgroup = warpgroup_id();
  Pipes pipes(shared);
  pdl_launch_dependents();
  pdl_wait();

  if (warpgroup == CONSUMERS) {
    move_registers<true>();
    PipelineState<TURN_STAGES> turns{shared.pass.turn_pipeline};
    if (const int warp = shfl(threadIdx.x % 128 / 32, 0); warp == 0) {
      const Side queries = {q, d_out, q_steps, d_out_steps};
      const Side keys = {k, v, k_steps, v_steps};
      Producer{{shared, pipes, queries, keys, statistics}, reach, heads, queue}.run(works);
    } else if (warp == 1) {
      for_each_step(shared, pipes, heads, counts, [&](const Work& work, const int* count) {
        turns.producer_acquire();
        if (elect_one()) {
          while (rank_of(work) && read_count(count) < rank_of(work)) {
          }
          turns.full().arrive();
        }
        turns.advance();
      });
    } else if (warp == 2) {
      for_each_step(shared, pipes, heads, counts, [&](const Work&, int* count) {
        shared.pass.added[turns.stage].wait(turns.phase);
        if (elect_one()) {
          count_up(count);
        }
        turns.consumer_release();
      });
    }
    return;
  }

  move_registers<false>();
  QueryShares shares = {shared, heads, query_sums, dq, key_size, scale, warpgroup};
  while (true) {
    pipes.work.consumer_wait();
    const Work& work = shared.work[pipes.work.stage];
    if (!work.lines) {
      break;
    }
    const int first_line = shfl(work.first_line + warpgroup * HALF, 0);
    Consumer consumer = {shared, pipes, reach, warpgroup, first_line, scale, softcap};
    Gradients<true, true> sums;
    if (const int halves = shfl(work.halves, 0)) {
      consumer.take_own();
      // Here the next document's keys would reach dQ.
      if (const int lines = shfl(work.lines, 0) - warpgroup * HALF; lines < HALF) {
        clear_lines_from(shared.own[0][warpgroup], max(lines, 0));
      }
      Steps steps = {consumer, shares, work};
      Stretches{stretch_sums}.add_up(sums, halves, [&](int count) {
        NO_UNROLL
        for (int i = 0; i < count; i++) {
          steps.take(sums);
        }
      });
      steps.finish();
      consumer.release_own();
    } else {
      shares.fill_padding(work);
    }
    Output{first_gradient, key_size}.store(sums.first, work, warpgroup, scale);
    Output{second_gradient, value_size}.store(sums.second, work, warpgroup, 1.f);
    pipes.work.consumer_release();
  }
}
