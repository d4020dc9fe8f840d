// The gradients of block-sparse attention on Hopper, in two passes (items.cuh), so that each sum
// has one owner and no float is added atomically. Both recompute, for each 64 x 64 that is stored:
//
//   P = exp(Q K^T * scale - lse)        dS = P * (dO V^T - delta)
//   dQ = scale * dS K                   dK = scale * dS^T Q        dV = P^T dO
//
// The pass that owns the keys works on the transposes. So in both, the first own operand meets the
// first streamed one in the scores, and the two second ones give dP.
// Blocks are persistent and warp-specialised. Each of two consumer warpgroups owns half of a strip,
// and skips what it does not see. Bound by the tensor cores and their reads of shared memory.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                         // of the operands
  static constexpr int K_BLOCKS = PLANNED;       // the keys' head size, in 64s
  static constexpr int SHARED_BUDGET = PLANNED;  // bytes of shared memory for a block
  static constexpr int BLOCK = PLANNED;          // the side of a layout's block
  static constexpr bool OWNS_KEYS = PLANNED;     // whether it finds dK and dV, and not dQ
};

#include "blocksparse/attention/producer.cuh"
#include "common/store_rows.cuh"

constexpr int CONSUMERS = 2;
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;

// With one gradient to sum, there are registers for the own operands, whose place is then free.
// But at a head size of 64, ptxas 13.0 gives those registers to dS as well.
constexpr bool OWN_IN_REGISTERS = !Config::OWNS_KEYS && Config::K_BLOCKS > 1;
constexpr int OWN_STAGES = OWN_IN_REGISTERS ? 1 : 2;
constexpr int WORK_STAGES = 3;
constexpr int MAX_STAGES = 6;

// 16 values of k, in a descriptor's units: 32 bytes along a row, or 16 rows.
constexpr int ALONG_ROW = 2;
constexpr int DOWN_ROWS = 128;

using Tile = SwizzledTile<HALF>;
using Operand = Tile[Config::K_BLOCKS];

template <int STAGE_COUNT>
struct Storage {
  Operand own[OWN_STAGES][CONSUMERS][2];
  Operand streamed[STAGE_COUNT][2];
  alignas(16) float statistics[STAGE_COUNT][2][HALF];  // of streamed queries: row_statistics.cu
  Half halves[STAGE_COUNT];
  Work work[WORK_STAGES];
  Pipeline<WORK_STAGES> work_pipeline;
  Pipeline<OWN_STAGES> own_pipeline;
  Pipeline<STAGE_COUNT> streamed_pipeline;
};

constexpr int STAGES = stages_that_fit<Storage, Config::SHARED_BUDGET, MAX_STAGES>();
using SharedStorage = Storage<STAGES>;
EXPORT_SHARED_SIZE(SharedStorage);

struct Pipes {
  PipelineState<WORK_STAGES> work;
  PipelineState<OWN_STAGES> own;
  PipelineState<STAGES> streamed;
};

// Q and dO, or K and V.
struct Pair {
  const TensorMap &first, &second;
  BatchSteps first_steps, second_steps;

  void load(Operand (&to)[2], int z, int head, int line, Mbarrier& full, bool evict_first) const {
    load_half(to[0], 0, first, line, first_steps.batch(z, head), full, evict_first);
    load_half(to[1], 0, second, line, second_steps.batch(z, head), full, evict_first);
  }
};

struct Producer {
  SharedStorage& shared;
  Pipes& pipes;
  const Pair& own;
  const Pair& streamed;
  const Strided<const Config::Value, 3>& statistics;
  const Pass& sizes;
  const Lengths& lengths;
  int group;

  void load_own(const Item& item) {
    pipes.own.producer_acquire();
    if (elect_one()) {
      arrive_expect_bytes(pipes.own.full(), CONSUMERS * 2 * HALF_BYTES);
      for (int i = 0; i < CONSUMERS; i++) {
        own.load(shared.own[pipes.own.stage][i], item.z, item.head, item.strip * STRIP + i * HALF,
                 pipes.own.full(), /*evict_first=*/true);
      }
    }
    pipes.own.advance();
  }

  void load_streamed(int z, int head, Half half) {
    auto& pipe = pipes.streamed;
    pipe.producer_acquire();
    if (elect_one()) {
      shared.halves[pipe.stage] = half;
      arrive_expect_bytes(pipe.full(), 2 * HALF_BYTES);
      streamed.load(shared.streamed[pipe.stage], z, head, half.line, pipe.full(), false);
    }
    if constexpr (Config::OWNS_KEYS) {
      UNROLL
      for (int i = 0; i < 4; i++) {
        const int row = i / 2 * 32 + lane_id();
        cp_async<4>(&shared.statistics[pipe.stage][i % 2][row],
                    (const float*)statistics.at(z, head, half.line + row) + i % 2,
                    half.line + row < lengths.streamed);
      }
      pipe.full().arrive_after_cp_async();
    }
    pipe.advance();
  }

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
    publish(pipes.work, shared.work, {item.z, item.head, item.strip, item.slot, count, is_bad});
    if (!count) {
      return;
    }
    load_own(item);
    for (int i = 0; i < sizes.streamed_heads; i++) {
      const int head = Config::OWNS_KEYS ? item.head * group + i : item.head / group;
      halves_of(i).for_each_seen([&](Half half) { load_streamed(item.z, head, half); });
    }
  }
};

// A lane has two rows of its consumer's 64, in the layout of common/ptx_mma.cuh.
using Scores = float[HALF / 2];
using Gradient = float[Config::K_BLOCKS * 32];
using Fragments = unsigned[HALF / 16][4];

inline int lane_row(int half) {
  return int(threadIdx.x % 128) / 32 * 16 + lane_id() / 4 + half * 8;
}
inline int lane_column(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

struct Consumer {
  SharedStorage& shared;
  Pipes& pipes;
  const Lengths& lengths;
  int consumer;
  float scale;  // in powers of two
  int first_line;
  Vec<float, 2> row_statistics[2];
  unsigned own[OWN_IN_REGISTERS ? 2 : 1][OWN_IN_REGISTERS ? Config::K_BLOCKS * 4 : 1][4];

  void take_own() {
    pipes.own.consumer_wait();
    if constexpr (OWN_IN_REGISTERS) {
      const int row = int(threadIdx.x % 128) / 32 * 16 + lane_id() % 16;
      UNROLL
      for (int i = 0; i < 2 * Config::K_BLOCKS * 4; i++) {
        const int k = i / 2;
        Tile& tile = shared.own[0][consumer][i % 2][k / 4];
        ldmatrix<4, false>(own[i % 2][k], tile.at(row, k % 4 * 32 + lane_id() / 16 * 16));
      }
      pipes.own.consumer_release();
    }
  }

  // Of own and streamed operand WHICH.
  template <int WHICH>
  void start_scores(Scores& scores) {
    const unsigned a = wgmma_descriptor(shared.own[pipes.own.stage][consumer][WHICH]);
    const unsigned b = wgmma_descriptor(shared.streamed[pipes.streamed.stage][WHICH]);
    fence_operand(scores);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < Config::K_BLOCKS * 4; k++) {
      const unsigned step = k / 4 * Tile::DESCRIPTOR_STRIDE + k % 4 * ALONG_ROW;
      if constexpr (OWN_IN_REGISTERS) {
        // A is the own side, and B the streamed.
        wgmma_from_registers<Config::Value, false>(
            scores, own[WHICH * OWN_IN_REGISTERS][k * OWN_IN_REGISTERS], b + step, k > 0);
      } else {
        // A is the own side, and B the streamed.
        wgmma<Config::Value>(scores, a + step, b + step, k > 0);
      }
    }
    wgmma_commit();
  }

  // gradient += weights times streamed operand `which`.
  void start_gradient(Gradient& gradient, Fragments& fragments, const Scores& weights, int which) {
    UNROLL
    for (int i = 0; i < HALF / 4; i++) {
      fragments[i / 4][i % 4] = pack<Config::Value>(weights[2 * i], weights[2 * i + 1]);
    }
    // The operand has a row for each k, and spans several tiles. Bits 16 and up give their
    // distance.
    const unsigned b = wgmma_descriptor(shared.streamed[pipes.streamed.stage][which]) +
                       (Tile::DESCRIPTOR_STRIDE << 16);
    fence_operand(gradient);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < HALF / 16; k++) {
      // A is P or dS, as the scores left them, and B the streamed side.
      wgmma_from_registers<Config::Value, true>(gradient, fragments[k], b + k * DOWN_ROWS);
    }
    wgmma_commit();
  }

  // The lse or the delta of score i's query.
  float statistic(int which, int i) const {
    if constexpr (Config::OWNS_KEYS) {
      const float2 pair =
          *(const float2*)&shared.statistics[pipes.streamed.stage][which][lane_column(i & ~1)];
      return i % 2 ? pair.y : pair.x;
    }
    return row_statistics[i / 2 % 2][which];
  }

  // Zeroes what is right of the diagonal, or of a key past the end.
  void mask(Scores& x, int streamed_line) const {
    const int first_key = Config::OWNS_KEYS ? first_line : streamed_line;
    const int keys = (Config::OWNS_KEYS ? lengths.own : lengths.streamed) - first_key;
    const bool is_diagonal = lengths.causal && streamed_line == first_line;
    if (!is_diagonal && keys >= HALF) {
      return;
    }
    UNROLL
    for (int i = 0; i < HALF / 2; i++) {
      const int key = Config::OWNS_KEYS ? lane_row(i / 2 % 2) : lane_column(i);
      const int query = Config::OWNS_KEYS ? lane_column(i) : lane_row(i / 2 % 2);
      x[i] = key >= keys || (is_diagonal && key > query) ? 0.f : x[i];
    }
  }

  // `second` is dV, if the keys are owned.
  void multiply(Gradient& first, Gradient& second, int streamed_line) {
    Scores p, dp;
    Fragments p_fragments, ds_fragments;
    start_scores<0>(p);
    start_scores<1>(dp);
    wgmma_wait<1>();
    fence_operand(p);
    UNROLL
    for (int i = 0; i < HALF / 2; i++) {
      p[i] = fast_exp2(fmaf(p[i], scale, -statistic(0, i)));
    }
    mask(p, streamed_line);
    wgmma_wait<0>();
    fence_operand(dp);
    UNROLL
    for (int i = 0; i < HALF / 2; i++) {
      dp[i] = p[i] * (dp[i] - statistic(1, i));
    }
    if constexpr (Config::OWNS_KEYS) {
      start_gradient(second, p_fragments, p, 1);
    }
    start_gradient(first, ds_fragments, dp, 0);
    wgmma_wait<0>();
    fence_operand(first);
    if constexpr (Config::OWNS_KEYS) {
      fence_operand(second);
    }
  }

  void run(Gradient& first, Gradient& second, int halves) {
    take_own();
    NO_UNROLL
    for (int i = 0; i < halves; i++) {
      pipes.streamed.consumer_wait();
      const Half half = shared.halves[pipes.streamed.stage];
      if (shfl(half.seen_by, 0) >> consumer & 1) {
        multiply(first, second, shfl(half.line, 0));
      }
      pipes.streamed.consumer_release();
    }
    if constexpr (!OWN_IN_REGISTERS) {
      pipes.own.consumer_release();
    }
  }
};

inline void store_gradient(const Gradient& gradient, const Strided<Config::Value, 3>& out,
                           const Strided<float, 2>& shares, const Work& work,
                           const Lengths& lengths, int consumer, float scale) {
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

// `statistics` is dQ, as row_statistics.cu left it. A query past the end is all zeros, and adds
// none. The gradients are those of the own operands: dK and dV, or dQ alone.
KERNEL(128 * (CONSUMERS + 1), 1)
blocksparse_attention_backward(TENSOR_MAP q, TENSOR_MAP d_out, TENSOR_MAP k, TENSOR_MAP v,
                               BatchSteps q_steps, BatchSteps d_out_steps, BatchSteps k_steps,
                               BatchSteps v_steps, Strided<const Config::Value, 3> statistics,
                               Strided<Config::Value, 3> first_gradient,
                               Strided<Config::Value, 3> second_gradient,
                               Strided<float, 2> first_shares, Strided<float, 2> second_shares,
                               ItemQueue* queue, const Item* items, const EntryRange* ranges,
                               const Entry* entries, Pass sizes, Lengths lengths, int group,
                               float scale) {
  SharedStorage& shared = *(SharedStorage*)aligned_shared;
  if (threadIdx.x == 0) {
    shared.work_pipeline.init(1, 4 * CONSUMERS);
    shared.own_pipeline.init(1, 4 * CONSUMERS);
    shared.streamed_pipeline.init(Config::OWNS_KEYS ? 1 + 32 : 1, 4 * CONSUMERS);
  }
  __syncthreads();
  const int warpgroup = warpgroup_id();
  Pipes pipes = {{shared.work_pipeline}, {shared.own_pipeline}, {shared.streamed_pipeline}};
  pdl_launch_dependents();
  pdl_wait();

  if (warpgroup == CONSUMERS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (threadIdx.x % 128 < 32) {
      const Pair queries = {q, d_out, q_steps, d_out_steps};
      const Pair keys = {k, v, k_steps, v_steps};
      Producer producer = {shared,
                           pipes,
                           Config::OWNS_KEYS ? keys : queries,
                           Config::OWNS_KEYS ? queries : keys,
                           statistics,
                           sizes,
                           lengths,
                           group};
      for_each_item(queue, items, [&](const Item& item) { producer.load(item, ranges, entries); });
      publish(pipes.work, shared.work, {0, -1});
      cp_async_wait_all();
    }
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    while (true) {
      pipes.work.consumer_wait();
      const Work& work = shared.work[pipes.work.stage];
      if (work.head < 0) {
        break;
      }
      const int first_line = shfl(work.strip * STRIP + warpgroup * HALF, 0);
      Consumer consumer = {shared, pipes, lengths, warpgroup, scale * LOG2_E, first_line};
      UNROLL
      for (int half = 0; half < 2 && !Config::OWNS_KEYS; half++) {
        const int row = first_line + lane_row(half);
        consumer.row_statistics[half].load_streaming(
            (const float*)statistics.at(work.z, work.head, row), row < lengths.own);
      }
      Gradient first = {}, second = {};
      if (const int halves = shfl(work.halves, 0)) {
        consumer.run(first, second, halves);
      }
      store_gradient(first, first_gradient, first_shares, work, lengths, warpgroup, scale);
      if constexpr (Config::OWNS_KEYS) {
        store_gradient(second, second_gradient, second_shares, work, lengths, warpgroup, 1.f);
      }
      pipes.work.consumer_release();
    }
  }
}
