// The gradient of product-key top-k: each value's gradient is added to its column of every factor.
// A warp owns a few rows, and one tile of their columns if they are very long. Each lane adds up
// one factor of one row in shared memory, in the order of the slots. Bound by GPU memory.
//
// Macros: those that ProductKey and Config read; Score (the type).
#include "memory/topk/factors.cuh"

struct Config {
  static constexpr int ROWS = WARP_ROWS;     // that a warp takes
  static constexpr int TILE = TILE_COLUMNS;  // of each row, that a warp takes
};

constexpr int ROWS = Config::ROWS;
constexpr int TILE = Config::TILE;
constexpr int FACTORS = ProductKey::FACTORS;
constexpr i64 COLUMNS = ProductKey::first_column(FACTORS);
constexpr int TILES = ceil_div(COLUMNS, TILE);
constexpr int PER_LANE = ceil_div(K, 32);

// The odd strides spread the lanes over the banks.
struct WarpStorage {
  float sums[ROWS][TILE + 1];  // the last takes what falls outside the tile
  float gradients[ROWS][K | 1];
  unsigned short columns[ROWS * FACTORS][(K + 1) / 2 * 2 | 2];  // within the tile
};

struct SharedStorage {
  WarpStorage of_warp[WARPS_PER_BLOCK];
};
EXPORT_SHARED_SIZE(SharedStorage);

// A slot's digits are its columns, with the last factor's lowest.
template <int FACTOR = FACTORS - 1>
void list_columns(WarpStorage& shared, int row, int n, unsigned digits, i64 tile_start) {
  if constexpr (FACTOR >= 0) {
    constexpr unsigned SIZE = ProductKey::SIZES[FACTOR];
    constexpr i64 FIRST = ProductKey::first_column(FACTOR);
    const i64 column = FIRST + digits % SIZE - tile_start;
    shared.columns[row * FACTORS + FACTOR][n] =
        TILES == 1 || in_range(column, TILE) ? column : TILE;
    list_columns<FACTOR - 1>(shared, row, n, digits / SIZE, tile_start);
  }
}

KERNEL(128)
product_key_topk_backward(Strided<const Score, 2> d_values, const int* slots, i64 rows,
                          Score* d_scores) {
  WarpStorage& shared = ((SharedStorage*)dynamic_shared)->of_warp[threadIdx.x / 32];
  const int lane = lane_id();
  const i64 first_row = i64(global_warp_id() / TILES) * ROWS;
  const i64 tile_start = i64(global_warp_id() % TILES) * TILE;
  if (first_row >= rows) {
    return;
  }

  unsigned own_slots[ROWS][PER_LANE];
  Score own_gradients[ROWS][PER_LANE];
  UNROLL
  for (int i = 0; i < ROWS * PER_LANE; i++) {
    const i64 row = min(first_row + i / PER_LANE, rows - 1);
    const int n = min(i % PER_LANE * 32 + lane, K - 1);
    own_slots[i / PER_LANE][i % PER_LANE] = slots[row * K + n];
    own_gradients[i / PER_LANE][i % PER_LANE] = d_values(row, n);
  }
  for (int i = lane; i < ROWS * (TILE + 1); i += 32) {
    (&shared.sums[0][0])[i] = 0.f;
  }
  UNROLL
  for (int i = 0; i < ROWS * PER_LANE; i++) {
    const int row = i / PER_LANE;
    const int n = i % PER_LANE * 32 + lane;
    if (n < K) {
      shared.gradients[row][n] = to_float(own_gradients[row][i % PER_LANE]);
      list_columns(shared, row, n, own_slots[row][i % PER_LANE], tile_start);
    }
  }
  __syncwarp();

  for (int job = lane; job < ROWS * FACTORS; job += 32) {
    UNROLL_BY(8)
    for (int n = 0; n < K; n++) {
      shared.sums[job / FACTORS][shared.columns[job][n]] += shared.gradients[job / FACTORS][n];
    }
  }
  __syncwarp();

  for (int i = lane; i < ROWS * TILE; i += 32) {
    const i64 row = first_row + i / TILE;
    const i64 column = tile_start + i % TILE;
    if (row < rows && column < COLUMNS) {
      d_scores[row * COLUMNS + column] = from_float<Score>(shared.sums[i / TILE][i % TILE]);
    }
  }
}
