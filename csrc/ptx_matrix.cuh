// Inline PTX for the tensor cores.
//
// In a result of N columns, each warp has 16 rows. With g = lane / 4 and c = lane % 4, a lane's
// d[i] is at row g + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * c + i % 2.
#pragma once
#include <ptx_async.cuh>

#include "common.cuh"

// Loads COUNT matrices of 8 x 8 16-bit elements. Lane 8 * m + r names row r of matrix m.
#define LOAD_MATRICES(shape, list, ...) \
  asm volatile("ldmatrix.sync.aligned.m8n8" shape ".shared.b16 " list : __VA_ARGS__ : "r"(shared_address(row)) : "memory")
template <int COUNT, bool TRANSPOSE> void load_matrices(unsigned* x, const void* row) {
#define TWO "{%0,%1}, [%2];", "=r"(x[0]), "=r"(x[1])
#define FOUR "{%0,%1,%2,%3}, [%4];", "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
#define EXPANDED(macro, ...) macro(__VA_ARGS__)
  if constexpr (COUNT == 2 && TRANSPOSE) EXPANDED(LOAD_MATRICES, ".x2.trans", TWO);
  else if constexpr (COUNT == 2) EXPANDED(LOAD_MATRICES, ".x2", TWO);
  else if constexpr (TRANSPOSE) EXPANDED(LOAD_MATRICES, ".x4.trans", FOUR);
  else EXPANDED(LOAD_MATRICES, ".x4", FOUR);
}

// The reverse, for four matrices, from Hopper on.
#define STORE_MATRICES(shape)                                                          \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" shape ".shared.b16 [%0], {%1,%2,%3,%4};" \
               ::"r"(shared_address(row)), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory")
template <bool TRANSPOSE> void store_matrices(void* row, const unsigned* x) {
  if constexpr (TRANSPOSE) STORE_MATRICES(".trans");
  else STORE_MATRICES("");
}

// One warp's d[16 x 8] += a[16 x 16] b[16 x 8].
#define DEFINE_MMA(T)                                                                                             \
  inline void mma(T, float* d, const unsigned* a, const unsigned* b) {                                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                      \
  }
DEFINE_MMA(f16)
DEFINE_MMA(bf16)

// Names an operand of wgmma: rows of 128 bytes, swizzled as in a Panel, from `start` on. This is the
// low half of its descriptor, in units of 16 bytes. Volatile, or the compiler would keep every
// descriptor of a loop in a register of its own.
inline unsigned describe(const void* start) {
  unsigned address = shared_address(start);
  asm volatile("and.b32 %0, %0, 0x3ffff; shr.u32 %0, %0, 4;" : "+r"(address));
  return address;
}

// One warpgroup's d[64 x N] += a[64 x K] b[N x K]^T over 32 bytes of K, left running. A transposed
// operand has a row for each k. The inputs are the first operands, so that each width extends the last.
#define MORE(X, a, b, c, d, e, f, g, h) X(a) X(b) X(c) X(d) X(e) X(f) X(g) X(h)
#define WIDTH_8(X) X(4) X(5) X(6)
#define WIDTH_16(X) WIDTH_8(X) X(7) X(8) X(9) X(10)
#define WIDTH_32(X) WIDTH_16(X) MORE(X, 11, 12, 13, 14, 15, 16, 17, 18)
#define WIDTH_64(X) WIDTH_32(X) MORE(X, 19, 20, 21, 22, 23, 24, 25, 26) MORE(X, 27, 28, 29, 30, 31, 32, 33, 34)
#define WIDTH_128(X) WIDTH_64(X) MORE(X, 35, 36, 37, 38, 39, 40, 41, 42) MORE(X, 43, 44, 45, 46, 47, 48, 49, 50) \
  MORE(X, 51, 52, 53, 54, 55, 56, 57, 58) MORE(X, 59, 60, 61, 62, 63, 64, 65, 66)
#define WIDTH_192(X) WIDTH_128(X) MORE(X, 67, 68, 69, 70, 71, 72, 73, 74) MORE(X, 75, 76, 77, 78, 79, 80, 81, 82) \
  MORE(X, 83, 84, 85, 86, 87, 88, 89, 90) MORE(X, 91, 92, 93, 94, 95, 96, 97, 98)
#define NUMBER(i) ",%" #i
#define ACCUMULATOR(i) , "+f"(d[i - 3])
#define WGMMA_FORM(N, form, options)                                                                       \
  asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.s32 p, %2, 0; mov.b64 a, {%0, 0x40000040};"         \
               "mov.b64 b, {%1, 0x40000040}; wgmma.mma_async.sync.aligned.m64n" #N form                    \
               " {%3" WIDTH_##N(NUMBER) "}, a, b, p, 1, 1" options ";}"                                    \
               : "+r"(a), "+r"(b), "+r"(add), "+f"(d[0]) WIDTH_##N(ACCUMULATOR))
#define WGMMA_TRANSPOSES(N, form)                                                                          \
  if constexpr (TRANSPOSE_A && TRANSPOSE_B) WGMMA_FORM(N, form, ", 1, 1");                                 \
  else if constexpr (TRANSPOSE_A) WGMMA_FORM(N, form, ", 1, 0");                                           \
  else if constexpr (TRANSPOSE_B) WGMMA_FORM(N, form, ", 0, 1");                                           \
  else WGMMA_FORM(N, form, ", 0, 0")
#define DEFINE_WGMMA(N)                                                                                    \
  template <class T, bool TRANSPOSE_A = false, bool TRANSPOSE_B = false>                                   \
  void wgmma(float (&d)[N / 2], unsigned a, unsigned b, int add = 1) {                                     \
    if constexpr (same<T, e4m3>) WGMMA_FORM(N, "k32.f32.e4m3.e4m3", "");                                   \
    else if constexpr (same<T, f16>) { WGMMA_TRANSPOSES(N, "k16.f32.f16.f16"); }                           \
    else WGMMA_TRANSPOSES(N, "k16.f32.bf16.bf16");                                                         \
  }
DEFINE_WGMMA(8) DEFINE_WGMMA(16) DEFINE_WGMMA(32) DEFINE_WGMMA(64) DEFINE_WGMMA(128) DEFINE_WGMMA(192)

// A batch of wgmma stands between begin and commit. Its accumulators are pinned before the one and
// after the wait, or the compiler would move their other uses in between.
inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
inline void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
