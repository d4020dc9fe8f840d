// Stands in for csrc/ptx_matrix.cuh, with the operand layouts that the PTX manual gives.
#pragma once
#include <ptx_async.cuh>

#include "common.cuh"

template <int COUNT, bool TRANSPOSE> void load_matrices(unsigned* x, const void* row) {
  const auto* rows = (const unsigned short* const*)emulator::across_warp(row);
  const int g = lane_index() / 4, c = lane_index() % 4 * 2;
  for (int m = 0; m < COUNT; m++, rows += 8)
    x[m] = TRANSPOSE ? rows[c][g] | rows[c + 1][g] << 16 : rows[g][c] | rows[g][c + 1] << 16;
  __syncwarp();
}

template <class T> void mma(T, float* d, const unsigned* a, const unsigned* b) {
  float own[12];
  for (int i = 0; i < 12; i++) own[i] = unpack(T{}, i < 8 ? a[i / 2] : b[i / 2 - 4], i % 2);
  const auto* all = (const float* const*)emulator::across_warp(&own[0]);
  for (int i = 0; i < 4; i++) for (int k = 0; k < 16; k++) {
    const float *left = all[lane_index() / 4 * 4 + k % 8 / 2], *right = all[(lane_index() % 4 * 2 + i % 2) * 4 + k % 8 / 2];
    d[i] += left[k / 8 * 4 + i / 2 * 2 + k % 2] * right[8 + k / 8 * 2 + k % 2];
  }
  __syncwarp();
}

inline u64 describe(const void* start) { return ((const unsigned char*)start - aligned_shared) / 16; }

template <class T, bool TRANSPOSE_A, int HALF> void wgmma(float (&d)[HALF], u64 a, u64 b, int add = 1) {
  const auto element = [](u64 operand, int row, int column) {
    const int at = operand * 16 + row * 128 + column * sizeof(T);
    return to_float(*(const T*)(aligned_shared + (at ^ at / 128 % 8 * 16)));
  };
  for (int i = 0; i < HALF; i++) {
    const int m = threadIdx.x % 128 / 32 * 16 + lane_index() / 4 + i / 2 % 2 * 8, n = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    if (!add) d[i] = 0.f;
    for (int k = 0; k < 32 / sizeof(T); k++) d[i] += (TRANSPOSE_A ? element(a, k, m) : element(a, m, k)) * element(b, n, k);
  }
}

inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <int PENDING> void wgmma_wait() {}
inline void pin(float&) {}
