// Inline PTX for arithmetic, loads and stores. The sources use no CUDA header, so NVRTC alone
// builds them.
#pragma once

extern __shared__ __align__(16) unsigned char dynamic_shared[];

inline float f16_bits_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

inline unsigned round_to_f16_pair(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

inline unsigned round_to_bf16_pair(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

inline unsigned multiply_f16_pairs(unsigned a, unsigned b) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// clang-format off
#define DEFINE_MAX_ABS(name, type)                                                          \
  inline unsigned name(unsigned a, unsigned b) {                                            \
    asm("max.NaN.xorsign.abs." type " %0, %0, %1;" : "+r"(a) : "r"(b));                     \
    return a;                                                                               \
  }
DEFINE_MAX_ABS(max_abs_f16_pairs, "f16x2")
DEFINE_MAX_ABS(max_abs_bf16_pairs, "bf16x2")
DEFINE_MAX_ABS(max_abs_f32, "f32")
// clang-format on

inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A multiple of 16 bytes. Before Hopper nothing runs early enough to gain by it.
inline void prefetch_range_to_l2(const void* address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Predicated loads of BYTES into `words`. Written in C++, a batch of conditional loads is split up
// and waited for one by one.
// clang-format off
#define DEFINE_LOAD(name, policy)                                                           \
  template <int BYTES>                                                                      \
  void name(unsigned* words, const void* from, int predicate) {                             \
    if constexpr (BYTES == 16) {                                                            \
      asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0;"                                   \
                   "@p ld.global" policy ".v4.b32 {%0,%1,%2,%3}, [%4];}"                    \
                   : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])         \
                   : "l"(from), "r"(predicate));                                            \
    } else if constexpr (BYTES == 8) {                                                      \
      asm volatile("{.reg .pred p; setp.ne.s32 p, %3, 0;"                                   \
                   "@p ld.global" policy ".v2.b32 {%0,%1}, [%2];}"                          \
                   : "+r"(words[0]), "+r"(words[1])                                         \
                   : "l"(from), "r"(predicate));                                            \
    } else {                                                                                \
      asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0;"                                   \
                   "@p ld.global" policy ".u%3 %0, [%1];}"                                  \
                   : "+r"(words[0])                                                         \
                   : "l"(from), "r"(predicate), "n"(BYTES * 8));                            \
    }                                                                                       \
  }
DEFINE_LOAD(load_through_l1, ".ca")
DEFINE_LOAD(load_past_l1, ".cg")
DEFINE_LOAD(load_with_l2_prefetch, ".cg.L2::256B")  // also brings its neighbours into L2
// clang-format on

template <int BYTES>
void store_words(void* to, const unsigned* words) {
  if constexpr (BYTES == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]));
  } else if constexpr (BYTES == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
  } else {
    asm volatile("st.global.u%2 [%0], %1;" ::"l"(to), "r"(words[0]), "n"(BYTES * 8));
  }
}

// Whether L2 should evict some stored bytes after all others, or before them. From sm_80 on.
struct CachePolicy {
  unsigned long long bits;

  static CachePolicy keep_if(bool keep) {
    CachePolicy policy;
    if (keep) {
      asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy.bits));
    } else {
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy.bits));
    }
    return policy;
  }
};

// A warp's lanes must all give the same policy.
template <int BYTES>
void store_with_policy(void* to, const unsigned* words, CachePolicy policy) {
  if constexpr (BYTES == 16) {
    asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1,%2,%3,%4}, %5;" ::"l"(to),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(policy.bits));
  } else if constexpr (BYTES == 8) {
    asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1,%2}, %3;" ::"l"(to), "r"(words[0]),
                 "r"(words[1]), "l"(policy.bits));
  } else {
    static_assert(BYTES == 4);
    asm volatile("st.global.L2::cache_hint.b32 [%0], %1, %2;" ::"l"(to), "r"(words[0]),
                 "l"(policy.bits));
  }
}

// The same address in global memory, but hidden from the compiler, which would otherwise work it
// out again from its parts at every use.
template <class T>
T* in_register(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Adds to four aligned floats in global memory, atomically and without waiting.
inline void add_four_floats(float* to, const float* x) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(x[0]), "f"(x[1]),
               "f"(x[2]), "f"(x[3]));
#else
  for (int i = 0; i < 4; i++) {
    atomicAdd(to + i, x[i]);
  }
#endif
}

// A count in global memory, by which one block tells others of what it has written. Whoever sees a
// thread's step also sees all that the thread wrote before it, or had waited for at a barrier.
inline void count_up(int* count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count) : "memory");
}

inline int read_count(const int* count) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  return seen;
}

// Programmatic dependent launch (PDL): a kernel that is launched with it starts before the previous
// one ends. Until it has called pdl_wait(), it may write no global memory, and what it reads there
// may be stale, so is good only for a prefetch.
inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
