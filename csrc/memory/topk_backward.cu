// The gradient of product-key top-k: each value's gradient is added to its column of every factor.
// A warp owns one row of `d_scores`, which starts as zeros. Bound by instruction issue.
//
// Macros: Score (the type); K; FACTORS (a list of sizes).
#include "common/tensor.cuh"
#include "common/warp.cuh"

__device__ const int factors[] = {FACTORS};
constexpr int FACTOR_COUNT = sizeof(factors) / sizeof(factors[0]);
constexpr int PER_LANE = ceil_div(K, 32);

struct alignas(8) Term {
  float gradient;
  int column;
};

KERNEL(128)
product_key_topk_backward(Strided<const Score, 2> d_values, const int* slots, i64 rows,
                          Strided<Score, 1> d_scores) {
  __shared__ Term terms_of_warp[WARPS_PER_BLOCK][K];
  const i64 row = global_warp_id();
  if (row >= rows) {
    return;
  }
  const int lane = lane_id();
  Term* terms = terms_of_warp[threadIdx.x / 32];

  // A slot's digits are its columns, with the last factor's lowest.
  unsigned digits_left[PER_LANE];
  UNROLL
  for (int r = 0; r < PER_LANE; r++) {
    const int n = min(r * 32 + lane, K - 1);
    digits_left[r] = slots[row * K + n];
    if (n == r * 32 + lane) {
      terms[n].gradient = to_float(d_values(row, n));
    }
  }
  int first_column = 0;
  for (int f = 0; f < FACTOR_COUNT; f++) {
    first_column += factors[f];
  }

  for (int f = FACTOR_COUNT - 1; f >= 0; f--) {
    first_column -= factors[f];
    int column[PER_LANE];
    UNROLL
    for (int r = 0; r < PER_LANE; r++) {
      column[r] = digits_left[r] % factors[f];
      digits_left[r] /= factors[f];
      if (r * 32 + lane < K) {
        terms[r * 32 + lane].column = column[r];
      }
    }
    __syncwarp();
    // Lanes that share a column store the same sum.
    float sum[PER_LANE] = {};
    UNROLL_BY(8)
    for (int n = 0; n < K; n++) {
      const Term term = terms[n];
      UNROLL
      for (int r = 0; r < PER_LANE; r++) {
        if (term.column == column[r]) {
          sum[r] += term.gradient;
        }
      }
    }
    UNROLL
    for (int r = 0; r < PER_LANE; r++) {
      d_scores.at(row)[first_column + column[r]] = from_float<Score>(sum[r]);
    }
    __syncwarp();
  }
}
