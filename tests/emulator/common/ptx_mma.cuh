// Stands in for csrc/common/ptx_mma.cuh, with the operand layouts that the PTX manual gives.
#pragma once
#include "common/ptx_async.cuh"

#include "common/e4m3.cuh"
#include "common/warp.cuh"

inline float to_float(e4m3 x) {
  static struct Table {
    float values[256];
    Table() { for (int i = 0; i < 256; i++) values[i] = f16_bits_to_float(e4m3_to_f16_pair(i)); }
  } table;
  return table.values[x.bits];
}

template <int COUNT, bool TRANSPOSE> void ldmatrix(unsigned* x, const void* row) {
  const auto* rows = (const unsigned short* const*)emulator::across_warp(row);
  const int g = lane_id() / 4, c = lane_id() % 4 * 2;
  for (int m = 0; m < COUNT; m++, rows += 8)
    x[m] = TRANSPOSE ? rows[c][g] | rows[c + 1][g] << 16 : rows[g][c] | rows[g][c + 1] << 16;
  __syncwarp();
}

template <bool TRANSPOSE> void stmatrix(void* row, const unsigned* x) {
  const auto* rows = (unsigned short* const*)emulator::across_warp(row);
  const int g = lane_id() / 4, c = lane_id() % 4 * 2;
  for (int m = 0; m < 4; m++, rows += 8) for (int i = 0; i < 2; i++) (TRANSPOSE ? rows[c + i][g] : rows[g][c + i]) = x[m] >> 16 * i;
  __syncwarp();
}

template <class T> void mma_sync(float* d, const unsigned* a, const unsigned* b) {
  float own[12];
  for (int i = 0; i < 12; i++) own[i] = unpack<T>(i < 8 ? a[i / 2] : b[i / 2 - 4], i % 2);
  const auto* all = (const float* const*)emulator::across_warp(&own[0]);
  for (int i = 0; i < 4; i++) for (int k = 0; k < 16; k++) {
    const float *left = all[lane_id() / 4 * 4 + k % 8 / 2], *right = all[(lane_id() % 4 * 2 + i % 2) * 4 + k % 8 / 2];
    d[i] += left[k / 8 * 4 + i / 2 * 2 + k % 2] * right[8 + k / 8 * 2 + k % 2];
  }
  __syncwarp();
}

inline unsigned wgmma_descriptor(const void* start) { return ((const unsigned char*)start - aligned_shared) / 16; }

template <class T> float element(unsigned operand, int row, int column) {
  const int byte = column * sizeof(T), at = (operand % 0x10000 + byte / 128 * (operand >> 16)) * 16 + row * 128 + byte % 128;
  return to_float(*(const T*)(aligned_shared + (at ^ at / 128 % 8 * 16)));
}

template <class T> float element_of_pieces(unsigned operand, int row, int column) {
  return to_float(*(const T*)(aligned_shared + operand * 16 + column / 8 * 1024 + row * 16 + column % 8 * 2));
}

// `left` holds this lane's two rows of A.
template <class T, bool TRANSPOSE_B, bool PIECES, int HALF, int K>
void multiply_rows(float (&d)[HALF], const float (&left)[2][K], unsigned b, int add) {
  for (int i = 0; i < HALF; i++) if (i % 4 < 2) {
    const int n = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
    float top = add ? d[i] : 0.f, bottom = add ? d[i + 2] : 0.f;
    for (int k = 0; k < K; k++) {
      const int row = TRANSPOSE_B ? k : n, column = TRANSPOSE_B ? n : k;
      const float right = PIECES ? element_of_pieces<T>(b, row, column) : element<T>(b, row, column);
      top += left[0][k] * right, bottom += left[1][k] * right;
    }
    d[i] = top, d[i + 2] = bottom;
  }
}

template <class T, bool TRANSPOSE_A = false, bool TRANSPOSE_B = false, bool PIECES = false, int HALF>
void wgmma(float (&d)[HALF], unsigned a, unsigned b, int add = 1) {
  constexpr int K = 32 / sizeof(T);
  float left[2][K];
  for (int i = 0; i < 2 * K; i++) {
    const int m = threadIdx.x % 128 / 32 * 16 + lane_id() / 4 + i / K * 8;
    left[i / K][i % K] = TRANSPOSE_A ? element<T>(a, i % K, m) : element<T>(a, m, i % K);
  }
  multiply_rows<T, TRANSPOSE_B, PIECES>(d, left, b, add);
}

template <class T, bool TRANSPOSE_B, bool PIECES = false, int HALF>
void wgmma_from_registers(float (&d)[HALF], const unsigned (&a)[4], unsigned b, int add = 1) {
  const auto* quad = (const unsigned* const*)emulator::across_warp(&a[0]) + lane_id() / 4 * 4;
  float left[2][16];
  for (int i = 0; i < 32; i++) left[i / 16][i % 16] = unpack<T>(quad[i % 8 / 2][i % 16 / 8 * 2 + i / 16], i % 2);
  __syncwarp();
  multiply_rows<T, TRANSPOSE_B, PIECES>(d, left, b, add);
}

template <class T, bool TRANSPOSE_B> void wgmma_by_pieces(float (&d)[32], const unsigned (&a)[4], unsigned b, int add) {
  wgmma_from_registers<T, TRANSPOSE_B, true>(d, a, b, add);
}
template <class T, bool TRANSPOSE_B> void wgmma_by_pieces(float (&d)[32], unsigned a, unsigned b, int add) {
  wgmma<T, false, TRANSPOSE_B, true>(d, a, b, add);
}

inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING> void wgmma_wait() {}
inline void fence_operand(float&) {}
inline void fence_operand(int&) {}
