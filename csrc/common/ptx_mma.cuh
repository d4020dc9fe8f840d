// Inline PTX for the tensor cores: mma.sync, and Hopper's wgmma.
//
// In an accumulator of N columns, each warp has 16 rows. With g = lane / 4 and c = lane % 4, a
// lane's d[i] is at row g + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * c + i % 2.
#pragma once
#include "common/numeric.cuh"
#include "common/ptx_async.cuh"

// clang-format off
#define LDMATRIX_X2(options)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" options ".shared.b16 {%0,%1}, [%2];"         \
               : "=r"(x[0]), "=r"(x[1]) : "r"(shared_address(row)) : "memory")
#define LDMATRIX_X4(options)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0,%1,%2,%3}, [%4];"   \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                             \
               : "r"(shared_address(row)) : "memory")
#define STMATRIX_X4(options)                                                                \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" options ".shared.b16 [%0], {%1,%2,%3,%4};"   \
               :: "r"(shared_address(row)), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])      \
               : "memory")
#define MMA_SYNC(type)                                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                         \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                              \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
// clang-format on

// Loads COUNT matrices of 8 x 8 16-bit elements. Lane 8 * m + r names row r of matrix m.
template <int COUNT, bool TRANSPOSE>
void ldmatrix(unsigned* x, const void* row) {
  if constexpr (COUNT == 2 && TRANSPOSE) {
    LDMATRIX_X2(".trans");
  } else if constexpr (COUNT == 2) {
    LDMATRIX_X2("");
  } else if constexpr (TRANSPOSE) {
    LDMATRIX_X4(".trans");
  } else {
    LDMATRIX_X4("");
  }
}

// The reverse, for four matrices, from Hopper on.
template <bool TRANSPOSE>
void stmatrix(void* row, const unsigned* x) {
  if constexpr (TRANSPOSE) {
    STMATRIX_X4(".trans");
  } else {
    STMATRIX_X4("");
  }
}

// One warp's d[16 x 8] += a[16 x 16] b[16 x 8].
template <class T>
void mma_sync(float* d, const unsigned* a, const unsigned* b) {
  if constexpr (is_same<T, f16>) {
    MMA_SYNC("f16");
  } else {
    MMA_SYNC("bf16");
  }
}

// The low half of wgmma's descriptor for a SwizzledTile from `start` on. It counts units of 16
// bytes, so that adding to it moves within the tile. Volatile, or the compiler would keep every
// descriptor of a loop in a register of its own.
inline unsigned wgmma_descriptor(const void* start) {
  unsigned address = shared_address(start);
  asm volatile("and.b32 %0, %0, 0x3ffff; shr.u32 %0, %0, 4;" : "+r"(address));
  return address;
}

// wgmma names each accumulator register. The two descriptors and `accumulate` are operands 0 to 2,
// and d[0] is operand 3, so that each width's list extends the last.
// clang-format off
#define EIGHT(X, a, b, c, d, e, f, g, h) X(a) X(b) X(c) X(d) X(e) X(f) X(g) X(h)
#define OPERANDS_N8(X) X(4) X(5) X(6)
#define OPERANDS_N16(X) OPERANDS_N8(X) X(7) X(8) X(9) X(10)
#define OPERANDS_N32(X) OPERANDS_N16(X) EIGHT(X, 11, 12, 13, 14, 15, 16, 17, 18)
#define OPERANDS_N64(X) OPERANDS_N32(X)                                                     \
  EIGHT(X, 19, 20, 21, 22, 23, 24, 25, 26) EIGHT(X, 27, 28, 29, 30, 31, 32, 33, 34)
#define OPERANDS_N80(X) OPERANDS_N64(X) EIGHT(X, 35, 36, 37, 38, 39, 40, 41, 42)
#define OPERANDS_N96(X) OPERANDS_N80(X) EIGHT(X, 43, 44, 45, 46, 47, 48, 49, 50)
#define OPERANDS_N128(X) OPERANDS_N96(X)                                                    \
  EIGHT(X, 51, 52, 53, 54, 55, 56, 57, 58) EIGHT(X, 59, 60, 61, 62, 63, 64, 65, 66)
#define OPERANDS_N192(X) OPERANDS_N128(X)                                                   \
  EIGHT(X, 67, 68, 69, 70, 71, 72, 73, 74) EIGHT(X, 75, 76, 77, 78, 79, 80, 81, 82)         \
  EIGHT(X, 83, 84, 85, 86, 87, 88, 89, 90) EIGHT(X, 91, 92, 93, 94, 95, 96, 97, 98)
#define OPERANDS_N256(X) OPERANDS_N192(X)                                                   \
  EIGHT(X, 99, 100, 101, 102, 103, 104, 105, 106)                                           \
  EIGHT(X, 107, 108, 109, 110, 111, 112, 113, 114)                                          \
  EIGHT(X, 115, 116, 117, 118, 119, 120, 121, 122)                                          \
  EIGHT(X, 123, 124, 125, 126, 127, 128, 129, 130)
#define OPERAND_NAME(i) ",%" #i
#define OPERAND_CONSTRAINT(i) , "+f"(d[i - 3])

// The descriptors' high half says: 128-byte swizzle, and 1,024 bytes between groups of 8 rows.
#define DESCRIPTOR_HIGH "0x40000040"
#define WGMMA_ASM(N, types, transposes) WGMMA_ASM_WITH(N, types, transposes, DESCRIPTOR_HIGH)
#define WGMMA_ASM_WITH(N, types, transposes, b_high)                                        \
  asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.s32 p, %2, 0;"                       \
               "mov.b64 a, {%0, " DESCRIPTOR_HIGH "}; mov.b64 b, {%1, " b_high "};"         \
               "wgmma.mma_async.sync.aligned.m64n" #N types                                 \
               " {%3" OPERANDS_N##N(OPERAND_NAME) "}, a, b, p, 1, 1" transposes ";}"        \
               : "+r"(a), "+r"(b), "+r"(accumulate), "+f"(d[0])                             \
                 OPERANDS_N##N(OPERAND_CONSTRAINT))
#define WGMMA_16_BIT(N, types)                                                              \
  if constexpr (TRANSPOSE_A && TRANSPOSE_B) WGMMA_ASM(N, types, ", 1, 1");                  \
  else if constexpr (TRANSPOSE_A) WGMMA_ASM(N, types, ", 1, 0");                            \
  else if constexpr (TRANSPOSE_B) WGMMA_ASM(N, types, ", 0, 1");                            \
  else WGMMA_ASM(N, types, ", 0, 0")

// Starts one warpgroup's d[64 x N] += a[64 x K] b[N x K]^T, over 32 bytes of K. A transposed
// operand has a row for each k.
#define DEFINE_WGMMA(N)                                                                     \
  template <class T, bool TRANSPOSE_A = false, bool TRANSPOSE_B = false>                    \
  void wgmma(float (&d)[N / 2], unsigned a, unsigned b, int accumulate = 1) {               \
    if constexpr (is_same<T, e4m3>) {                                                       \
      WGMMA_ASM(N, "k32.f32.e4m3.e4m3", "");                                                \
    } else if constexpr (is_same<T, f16>) {                                                 \
      WGMMA_16_BIT(N, "k16.f32.f16.f16");                                                   \
    } else {                                                                                \
      WGMMA_16_BIT(N, "k16.f32.bf16.bf16");                                                 \
    }                                                                                       \
  }
DEFINE_WGMMA(8)
DEFINE_WGMMA(16)
DEFINE_WGMMA(32)
DEFINE_WGMMA(64)
DEFINE_WGMMA(80)
DEFINE_WGMMA(96)
DEFINE_WGMMA(128)
DEFINE_WGMMA(192)

// The same for 16-bit types, with `a` in registers, as mma.sync has it for each warp. They must not
// change until wgmma_wait. They are the operands after the accumulator, and operand 0 is unused.
#define WGMMA_RS_ASM(N, a_operands, types, transpose, b_high)                               \
  asm volatile("{.reg .pred p; .reg .b64 b; setp.ne.s32 p, %2, 0;"                          \
               "mov.b64 b, {%1, " b_high "};"                                               \
               "wgmma.mma_async.sync.aligned.m64n" #N types                                 \
               " {%3" OPERANDS_N##N(OPERAND_NAME) "}, " a_operands ", b, p, 1, 1" transpose ";}"\
               : "=r"(unused), "+r"(b), "+r"(accumulate), "+f"(d[0])                        \
                 OPERANDS_N##N(OPERAND_CONSTRAINT)                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define WGMMA_RS(N, a_operands, types)                                                      \
  if constexpr (TRANSPOSE_B) WGMMA_RS_ASM(N, a_operands, types, ", 1", DESCRIPTOR_HIGH);    \
  else WGMMA_RS_ASM(N, a_operands, types, ", 0", DESCRIPTOR_HIGH)
#define DEFINE_WGMMA_FROM_REGISTERS(N, a_operands)                                          \
  template <class T, bool TRANSPOSE_B>                                                      \
  void wgmma_from_registers(float (&d)[N / 2], const unsigned (&a)[4], unsigned b,          \
                            int accumulate = 1) {                                           \
    unsigned unused;                                                                        \
    if constexpr (is_same<T, f16>) {                                                        \
      WGMMA_RS(N, a_operands, "k16.f32.f16.f16");                                           \
    } else {                                                                                \
      WGMMA_RS(N, a_operands, "k16.f32.bf16.bf16");                                         \
    }                                                                                       \
  }
DEFINE_WGMMA_FROM_REGISTERS(32, "{%19,%20,%21,%22}")
DEFINE_WGMMA_FROM_REGISTERS(64, "{%35,%36,%37,%38}")
DEFINE_WGMMA_FROM_REGISTERS(80, "{%43,%44,%45,%46}")
DEFINE_WGMMA_FROM_REGISTERS(128, "{%67,%68,%69,%70}")
DEFINE_WGMMA_FROM_REGISTERS(192, "{%99,%100,%101,%102}")
DEFINE_WGMMA_FROM_REGISTERS(256, "{%131,%132,%133,%134}")

// The same two for 64 columns, where `b` is part of a PiecedTile, which has no swizzle. Its
// descriptor gives the distances between cores of 8 x 8: along k in bits 16 on, and along n in the
// high half. They are 1,024 bytes from piece to piece, and 128 down a piece.
template <class T, bool TRANSPOSE_B>
void wgmma_by_pieces(float (&d)[32], const unsigned (&a)[4], unsigned b, int accumulate) {
  unsigned unused;
  b += (TRANSPOSE_B ? 0x8 : 0x40) << 16;
#define BY_PIECES(types)                                                                    \
  if constexpr (TRANSPOSE_B) WGMMA_RS_ASM(64, "{%35,%36,%37,%38}", types, ", 1", "0x40");   \
  else WGMMA_RS_ASM(64, "{%35,%36,%37,%38}", types, ", 0", "0x8")
  if constexpr (is_same<T, f16>) {
    BY_PIECES("k16.f32.f16.f16");
  } else {
    BY_PIECES("k16.f32.bf16.bf16");
  }
}

template <class T, bool TRANSPOSE_B>
void wgmma_by_pieces(float (&d)[32], unsigned a, unsigned b, int accumulate) {
  static_assert(TRANSPOSE_B);
  b += 0x8 << 16;
  if constexpr (is_same<T, f16>) {
    WGMMA_ASM_WITH(64, "k16.f32.f16.f16", ", 0, 1", "0x40");
  } else {
    WGMMA_ASM_WITH(64, "k16.f32.bf16.bf16", ", 0, 1", "0x40");
  }
}
// clang-format on

// A batch of wgmma stands between wgmma_fence and wgmma_commit. Its accumulators need
// fence_operand before the one and after wgmma_wait, or the compiler would move their other uses
// in between.
inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

inline void fence_operand(float& x) { asm volatile("" : "+f"(x)::"memory"); }
inline void fence_operand(int& x) { asm volatile("" : "+r"(x)); }
