// One or several 16-bit linear layers on up to 16 tokens, as in a decode step:
//   out = residual + rms_norm(x) weight^T + bias
// A block owns 16 rows of one weight, and its warps take turns along K. Each warp has its own
// pipeline of the weights (few_rows_pipeline.cuh), and reads x straight into registers.
// Bound by reading the weights.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;                  // of the operands
  static constexpr int STAGES = PLANNED;  // of the pipeline
  static constexpr int DEPTH = PLANNED;   // K, the length of the sums
  static constexpr int LAYERS = PLANNED;  // that share the input
  struct PerLayer {
    int of[LAYERS];
  };
  static constexpr PerLayer WIDTHS = {PLANNED};         // each layer's outputs
  static constexpr PerLayer FIRST_COLUMNS = {PLANNED};  // each layer's place in `out`
  static constexpr int TOKEN_TILES = PLANNED;           // of 8 tokens each
  static constexpr bool TMA = PLANNED;                  // whether it loads by TMA, and not cp.async
  static constexpr bool CONSTANT_WEIGHTS = PLANNED;     // whether no running kernel writes them
  static constexpr bool HAS_NORM = PLANNED;             // whether an RMSNorm comes first
};

#include "common/few_rows_pipeline.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int TOKENS = 8 * Config::TOKEN_TILES;
constexpr int BATCH = 4;  // the rounds of x that a lane loads at once

struct SharedStorage {
  union {
    Stages stages;
    float sums[TOKENS][BLOCK_ROWS + 4];  // padded against bank conflicts
  } of_warp[WARPS];
  Mbarrier full[WARPS][Config::STAGES];
  float squares[WARPS][TOKENS];
};
EXPORT_SHARED_SIZE(SharedStorage);

// A lane's share of one step of x: a token of each tile.
struct Operand {
  Piece x[2][Config::TOKEN_TILES];
  Piece norm_weight[2];

  void load(const Strided<const Config::Value, 1>& from, const Config::Value* weight, int tokens,
            int round) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int k = step_start(round) + piece_in_step(half);
      UNROLL
      for (int t = 0; t < Config::TOKEN_TILES; t++) {
        const int token = t * 8 + lane_id() / 4;
        x[half][t].load(from.at(token) + k, k < Config::DEPTH && token < tokens);
      }
      if constexpr (Config::HAS_NORM) {
        norm_weight[half].load(weight + k, k < Config::DEPTH);
      }
    }
  }

  // The norm's weight goes into x, and its factor for each token waits for the end.
  void apply_norm_weight(float (&squares)[Config::TOKEN_TILES]) {
    UNROLL
    for (int i = 0; i < 2 * Config::TOKEN_TILES; i++) {
      Piece& piece = x[i % 2][i / 2];
      float weighted[PIECE];
      UNROLL
      for (int c = 0; c < PIECE; c++) {
        squares[i / 2] += piece[c] * piece[c];
        weighted[c] = piece[c] * norm_weight[i % 2][c];
      }
      piece.set(weighted);
    }
  }

  void multiply(float (&sums)[Config::TOKEN_TILES][4], const Fragment& weights) const {
    UNROLL
    for (int i = 0; i < 4; i++) {
      const int half = i / 2;
      const int word = i % 2 * 2;
      const unsigned* upper = weights.upper[half].words + word;
      const unsigned* lower = weights.lower[half].words + word;
      const unsigned a[4] = {upper[0], lower[0], upper[1], lower[1]};
      UNROLL
      for (int t = 0; t < Config::TOKEN_TILES; t++) {
        mma_sync<Config::Value>(sums[t], a, x[half][t].words + word);
      }
    }
  }
};

// A warp's part of the sums over K.
struct Mainloop {
  float sums[Config::TOKEN_TILES][4] = {};
  float squares[Config::TOKEN_TILES] = {};

  void run(const WeightPipeline& pipeline, const Strided<const Config::Value, 1>& x,
           const Config::Value* norm_weight, int tokens) {
    NO_UNROLL
    for (int first = 0; first * WARPS * STEP < Config::DEPTH; first += BATCH) {
      Operand operands[BATCH];
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        operands[i].load(x, norm_weight, tokens, first + i);
      }
      UNROLL
      for (int i = 0; i < BATCH && step_start(first + i) < Config::DEPTH; i++) {
        if constexpr (Config::HAS_NORM) {
          operands[i].apply_norm_weight(squares);
        }
        operands[i].multiply(sums, pipeline.wait_and_read(first + i));
        pipeline.refill(first + i);
      }
    }
  }

  // The sums take the place of the warp's stages.
  void share(SharedStorage& shared) const {
    __syncwarp();
    UNROLL
    for (int t = 0; t < Config::TOKEN_TILES; t++) {
      UNROLL
      for (int i = 0; i < 4; i++) {
        const int token = t * 8 + lane_id() % 4 * 2 + i % 2;
        shared.of_warp[warp_id()].sums[token][i / 2 * 8 + lane_id() / 4] = sums[t][i];
      }
      const float of_pair = squares[t] + shfl_xor(squares[t], 1);
      shared.squares[warp_id()][t * 8 + lane_id() / 4] = of_pair + shfl_xor(of_pair, 2);
    }
    __syncthreads();
  }
};

// Adds up the warps' sums. A thread has one result, whose bias and residual it loads early.
struct Epilogue {
  const int token = threadIdx.x / BLOCK_ROWS;
  const int row = threadIdx.x % BLOCK_ROWS;
  const int column = blockIdx.x * BLOCK_ROWS + row;
  Vec<Config::Value, 1> bias, residual;

  Epilogue(const BlockRows& rows, const Strided<const Config::Value, 2>& residuals, int tokens) {
    const bool exists = token < tokens && row < rows.count;
    bias.load(rows.bias + row, exists && rows.bias);
    residual.load(residuals.at(token, column), exists && residuals.data);
  }

  void store(const SharedStorage& shared, const Strided<Config::Value, 1>& out, float eps) const {
    float sum = 0.f;
    float squares = 0.f;
    UNROLL
    for (int warp = 0; warp < WARPS; warp++) {
      sum += shared.of_warp[warp].sums[token][row];
      squares += shared.squares[warp][token];
    }
    sum *= Config::HAS_NORM ? rsqrtf(squares / Config::DEPTH + eps) : 1.f;
    out.at(token)[column] = from_float<Config::Value>(sum + bias[0] + residual[0]);
  }
};

// `residual` and any bias may be absent.
KERNEL(THREADS, 2)
few_rows_linear(Strided<Config::Value, 1> out, Strided<const Config::Value, 1> x,
                TENSOR_MAPS<Config::LAYERS> weight_maps,
                Several<const Config::Value, Config::LAYERS> weights,
                Several<const Config::Value, Config::LAYERS> biases,
                const Config::Value* norm_weight, float eps,
                Strided<const Config::Value, 2> residual, int tokens, int columns) {
  SharedStorage& shared = *(SharedStorage*)aligned_shared;
  pdl_launch_dependents();
  const BlockRows rows(weight_maps, weights, biases);
  // These go first, or each would wait behind the weights for GPU memory.
  if (Config::HAS_NORM && threadIdx.x == 0) {
    prefetch_range_to_l2(norm_weight, Config::DEPTH * sizeof(Config::Value));
  }
  if (rows.bias && int(threadIdx.x) < rows.count) {
    prefetch_to_l2(rows.bias + threadIdx.x);
  }
  const WeightPipeline pipeline = {shared.of_warp[warp_id()].stages, shared.full[warp_id()], rows};
  pipeline.start_and_wait_for_previous_kernel();

  const Epilogue epilogue(rows, residual, tokens);
  Mainloop mainloop;
  mainloop.run(pipeline, x, norm_weight, tokens);
  mainloop.share(shared);
  if (epilogue.token < tokens && epilogue.column < columns) {
    epilogue.store(shared, out, eps);
  }
}
