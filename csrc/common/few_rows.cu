// One or several 16-bit linear layers on up to 16 tokens, as in a decode step:
//   out = residual + rms_norm(x) weight^T + bias
// A block owns 16 rows of one weight, and its warps share K. Each lane copies what it will give
// mma.sync by cp.async: beside a kernel that fills shared memory, L1 is too small to keep plain
// loads in flight. Prefetching the rows into L2 only slows the previous kernel.
// Bound by reading the rows.
//
// Macros: Value (a 16-bit type); WARPS; TOKEN_TILES (of 8); HAS_NORM; LAYERS, and lists of their
// WIDTHS and of their FIRST_COLUMNS in `out`, which are multiples of 16.
#include "common/ptx_mma.cuh"
#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int STEP = 32;  // of K: eight neighbouring values for a lane, which only reorders the sum
constexpr int BATCH = 4;  // steps of a stage
constexpr int STAGES = 16 / WARPS;  // 64 KiB

struct alignas(16) Piece : Vec<Value, 8> {};

struct SharedStorage {
  Piece rows[STAGES][BATCH][2][THREADS];
  float products[WARPS][8 * TOKEN_TILES][16];
  float squares[WARPS][8 * TOKEN_TILES];
};
EXPORT_SHARED_SIZE(SharedStorage);

// This block's rows of its layer.
struct Rows {
  const Value* weight;
  const Value* bias;
  int count;  // none, in the padding between two layers

  Rows(const Several<const Value, LAYERS>& weights, const Several<const Value, LAYERS>& biases,
       int K) {
    constexpr int widths[] = {WIDTHS};
    constexpr int first_columns[] = {FIRST_COLUMNS};
    UNROLL
    for (int layer = 0; layer < LAYERS; layer++) {
      const int first = int(blockIdx.x) * 16 - first_columns[layer];
      if (layer == 0 || first >= 0) {
        weight = weights.data[layer] + i64(first) * K;
        bias = biases.data[layer] ? biases.data[layer] + first : nullptr;
        count = min(widths[layer] - first, 16);
      }
    }
  }
};

struct Sums {
  float products[TOKEN_TILES][4] = {};
  float squares[TOKEN_TILES] = {};

  // The norm's weight goes into x, and its factor for each token waits for the end.
  void add(const Piece& upper, const Piece& lower, Piece x, const Piece& norm_weight, int tile) {
    if constexpr (HAS_NORM) {
      float weighted[8];
      UNROLL
      for (int c = 0; c < 8; c++) {
        squares[tile] += x[c] * x[c];
        weighted[c] = x[c] * norm_weight[c];
      }
      x.set(weighted);
    }
    UNROLL
    for (int j = 0; j < 4; j += 2) {
      const unsigned a[4] = {upper.words[j], lower.words[j], upper.words[j + 1],
                             lower.words[j + 1]};
      mma_sync<Value>(products[tile], a, x.words + j);
    }
  }
};

// `residual` and any bias may be absent.
KERNEL(THREADS, 512 / THREADS)
few_rows_linear(Strided<Value, 1> out, Strided<const Value, 1> x,
                Several<const Value, LAYERS> weights, Several<const Value, LAYERS> biases,
                const Value* norm_weight, float eps, Strided<const Value, 2> residual, int tokens,
                int K, int columns) {
  SharedStorage& shared = *(SharedStorage*)dynamic_shared;
  const int warp = threadIdx.x / 32;
  const int group = lane_id() / 4;
  pdl_launch_dependents();
  const Rows rows(weights, biases, K);
  // These go first, or each would wait behind all the rows for GPU memory.
  if (HAS_NORM && threadIdx.x == 0) {
    prefetch_range_to_l2(norm_weight, K * sizeof(Value));
  }
  if (rows.bias && int(threadIdx.x) < rows.count) {
    prefetch_to_l2(rows.bias + threadIdx.x);
  }
  pdl_wait();

  const auto k_of = [&](int round, int i) {
    return ((round * WARPS + warp) * BATCH + i) * STEP + lane_id() % 4 * 8;
  };
  const auto copy_rows = [&](int round) {
    UNROLL
    for (int i = 0; i < 2 * BATCH; i++) {
      const int row = group + i % 2 * 8;
      const int k = k_of(round, i / 2);
      cp_async<16>(&shared.rows[round % STAGES][i / 2][i % 2][threadIdx.x],
                   rows.weight + i64(row) * K + k, k < K && row < rows.count);
    }
    cp_async_commit();
  };
  UNROLL
  for (int round = 0; round < STAGES; round++) {
    copy_rows(round);
  }

  Sums sums;
  const int rounds = ceil_div(K, WARPS * BATCH * STEP);
  for (int round = 0; round < rounds; round++) {
    Piece own_x[BATCH][TOKEN_TILES], own_norm[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      const int k = k_of(round, i);
      UNROLL
      for (int tile = 0; tile < TOKEN_TILES; tile++) {
        own_x[i][tile].load(x.at(tile * 8 + group) + k, k < K && tile * 8 + group < tokens);
      }
      if constexpr (HAS_NORM) {
        own_norm[i].load(norm_weight + k, k < K);
      }
    }
    cp_async_wait<STAGES - 1>();
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      const auto& halves = shared.rows[round % STAGES][i];
      const Piece upper = halves[0][threadIdx.x], lower = halves[1][threadIdx.x];
      UNROLL
      for (int tile = 0; tile < TOKEN_TILES; tile++) {
        sums.add(upper, lower, own_x[i][tile], own_norm[i], tile);
      }
    }
    __syncwarp();  // keeps the compiler from moving the next copies before these reads
    if (round + STAGES < rounds) {
      copy_rows(round + STAGES);
    } else {
      cp_async_commit();
    }
  }
  cp_async_wait_all();

  UNROLL
  for (int tile = 0; tile < TOKEN_TILES; tile++) {
    UNROLL
    for (int i = 0; i < 4; i++) {
      shared.products[warp][tile * 8 + lane_id() % 4 * 2 + i % 2][group + i / 2 * 8] =
          sums.products[tile][i];
    }
    const float of_pair = sums.squares[tile] + shfl_xor(sums.squares[tile], 1);
    shared.squares[warp][tile * 8 + group] = of_pair + shfl_xor(of_pair, 2);
  }
  __syncthreads();

  const int row = threadIdx.x % 16;
  const int column = blockIdx.x * 16 + row;
  for (int token = threadIdx.x / 16; token < tokens && column < columns; token += THREADS / 16) {
    float sum = 0.f;
    float sum_of_squares = 0.f;
    UNROLL
    for (int other = 0; other < WARPS; other++) {
      sum += shared.products[other][token][row];
      sum_of_squares += shared.squares[other][token];
    }
    sum *= HAS_NORM ? rsqrtf(sum_of_squares / K + eps) : 1.f;
    sum += rows.bias && row < rows.count ? to_float(rows.bias[row]) : 0.f;
    sum += residual.data ? to_float(residual(token, column)) : 0.f;
    out.at(token)[column] = from_float<Value>(sum);
  }
}
