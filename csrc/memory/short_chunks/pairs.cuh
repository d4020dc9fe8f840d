// The matrices of a chunk, from the pairs of entries that share a slot:
//   A[t, j] = sum of k[t] * decay(j -> t) * k[j]   for j < t
//   B[t, j] = sum of q[t] * decay(j -> t) * k[j]   for j <= t
//   N       = (I + A diag(beta))^-1 A
// They share one square: B lies on and below the diagonal, and A or N, transposed, above it.
#pragma once
#include "memory/short_chunks/runs.cuh"

// The sums are taken in fixed point, so that the order of the atomics changes no bit. A term is at
// most MAX_CARRIED in magnitude, and a sum has at most 256 terms.
constexpr float FIXED_POINT_ONE = 1 << 21;
constexpr float MAX_CARRIED = 2.f;

struct PairMatrix {
  static constexpr int STRIDE = C + 4;  // so that a column spreads over the banks
  union alignas(16) {
    int sums[C][STRIDE];
    float values[C][STRIDE];
  };

  void clear() {
    for (int i = threadIdx.x; i < C * STRIDE; i += THREADS) {
      sums[i / STRIDE][i % STRIDE] = 0;
    }
  }

  // Adds the pairs that `later` forms with the earlier writes among steps[begin, end). Returns its
  // weight times all their decays and its own: how much of the chunk's starting row it sees. That
  // is NaN if a positive g has taken the sums out of their range.
  float add_pairs(const Step& later, bool is_write, const Step* steps, int begin, int end) {
    int* first_sum = is_write ? &sums[0][later.token()] : &sums[later.token()][0];
    const int stride = is_write ? STRIDE : 1;
    float carried = later.weight() * later.decay * FIXED_POINT_ONE;
    float largest = fabsf(carried);
    NO_UNROLL
    for (int i = end - 1; i >= begin; i--) {
      const Step earlier = steps[i];
      if (earlier.is_write() && earlier.entry() < later.entry()) {
        atomicAdd(first_sum + earlier.token() * stride, __float2int_rn(carried * earlier.weight()));
        carried *= earlier.decay;
        largest = fmaxf(largest, fabsf(carried));
      }
    }
    return largest <= MAX_CARRIED * FIXED_POINT_ONE ? carried / FIXED_POINT_ONE : not_a_number();
  }

  void restore_scales(const TokenScalars* tokens) {
    for (int i = threadIdx.x; i < C * C; i += THREADS) {
      const int row = i / C;
      const int column = i % C;
      const float scaled = sums[row][column] / FIXED_POINT_ONE * tokens[column].write_scale;
      values[row][column] = scaled * tokens[row].scale(column > row);
    }
  }

  // Turns A into N = A - A diag(beta) N by forward substitution. Four lanes own a column of N, and
  // hold its rows in turns of four. The whole block calls this.
  void solve(const TokenScalars* tokens) {
    constexpr int BLOCKS = C / 16;
    const int j = threadIdx.x / 4;
    const int first_row = threadIdx.x % 4 * 4;
    float n[BLOCKS][4];
    if (j < C) {
      UNROLL
      for (int block = 0; block < BLOCKS; block++) {
        load_above_diagonal(n[block], j, block * 16 + first_row);
      }
      UNROLL
      for (int i = 0; i < C - 1; i++) {
        const int owner = lane_id() / 4 * 4 + i % 16 / 4;
        const float known = tokens[i].beta * shfl(n[i / 16][i % 4], owner);
        UNROLL
        for (int block = i / 16; block < BLOCKS; block++) {
          const float4 a = *(const float4*)&values[i][block * 16 + first_row];
          UNROLL
          for (int r = 0; r < 4; r++) {
            if (block > i / 16 || first_row + r > i % 16) {
              n[block][r] -= (&a.x)[r] * known;
            }
          }
        }
      }
    }
    __syncthreads();
    if (j < C) {
      UNROLL
      for (int i = 0; i < BLOCKS * 4; i++) {
        const int t = i / 4 * 16 + first_row + i % 4;
        if (t > j) {
          values[j][t] = n[i / 4][i % 4];
        }
      }
    }
  }

 private:
  void load_above_diagonal(float (&x)[4], int row, int first_column) const {
    UNROLL
    for (int r = 0; r < 4; r++) {
      x[r] = first_column + r > row ? values[row][first_column + r] : 0.f;
    }
  }
};
