// Stands in for csrc/common/ptx.cuh and for CUDA's built-ins, so that g++ compiles the kernels for a CPU.
// Clusters run one after another. Each thread is a coroutine that yields at barriers and warp
// collectives, so this checks a kernel's logic, and finds divergent barriers, but not races.
#pragma once
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

// Declared here because their C++ headers take longer to compile than a kernel does.
extern "C" float expf(float), fabsf(float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
extern "C" float exp2f(float), logf(float), log2f(float), tanhf(float), rintf(float), sqrtf(float);
extern "C" void *malloc(size_t), abort();

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
#define dynamic_shared emulator::shared_memory[emulator::rank]

namespace emulator {

constexpr int STACK = 64 * 1024, RANKS = 8;
alignas(1024) static unsigned char shared_memory[RANKS][227 * 1024];
static int rank;  // of the running block, in its cluster
// Values are exchanged through two alternating buffers, so one barrier for each exchange is enough.
struct Barrier { int members, arrived; unsigned round; unsigned long long values[2][1024]; };
static struct Thread {
  void* resume[5];
  const Barrier* barrier;  // the last that it came to, and in which round
  unsigned round;
  bool started, done;
  bool can_run() const { return !done && !(barrier && barrier->round == round); }
} threads[RANKS][1024];
static Barrier cluster, blocks[RANKS], warps[RANKS][32], warpgroups[RANKS][8];
static void* scheduler[5];
static void (*body)();
static bool progress;

[[gnu::noinline]] static void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] static void yield() {
  if (!__builtin_setjmp(threads[rank][threadIdx.x].resume)) jump(scheduler);
}

static void release_if_full(Barrier& barrier) {
  if (barrier.arrived == barrier.members) barrier.arrived = 0, barrier.round++;
  progress = true;
}

static const unsigned long long* exchange(Barrier& barrier, int member, unsigned long long value) {
  Thread& self = threads[rank][threadIdx.x];
  const unsigned round = self.round = barrier.round;
  self.barrier = &barrier;
  barrier.values[round % 2][member] = value, barrier.arrived++;
  release_if_full(barrier);
  while (barrier.round == round) yield();
  return barrier.values[round % 2];
}

template <class T> const unsigned long long* across_warp(T x) {
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof x);
  return exchange(warps[rank][threadIdx.x / 32], threadIdx.x % 32, bits);
}

// Threads are made once, and run the body again for each block.
static void thread_main() {
  for (;; yield()) {
    body();
    threads[rank][threadIdx.x].done = true, blocks[rank].members--, cluster.members--;
    release_if_full(blocks[rank]);
  }
}

[[gnu::noinline]] static void run(Thread& thread) {
  static ucontext_t context;
  if (__builtin_setjmp(scheduler)) return;
  if (thread.started) jump(thread.resume);
  thread.started = true;
  getcontext(&context);
  context.uc_stack = {malloc(STACK), 0, STACK};
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

template <class... Parameter>
int launch(void (*kernel)(Parameter...), void** given, int count, int size, int shared, int ranks) {
  static void (*current)(Parameter...);
  static void** arguments;
  current = kernel, arguments = given, gridDim.x = count, blockDim.x = size;
  body = [] {
    void** next = arguments;
    struct Call { Call(Parameter... values) { current(values...); } };
    Call{*(Parameter*)*next++...};
  };
  // Last block and last thread first: code that counts on the usual order then fails.
  for (int b = count - ranks; b >= 0; b -= ranks) {
    cluster.members = size * ranks;
    for (rank = 0; rank < ranks; rank++) {
      blocks[rank].members = size, memset(dynamic_shared, 0xff, shared);
      for (int i = 0; i < size; i++) threads[rank][i].done = false, warps[rank][i / 32].members = 32;
    }
    while (cluster.members) {
      progress = false;
      for (rank = ranks - 1; rank >= 0; rank--) for (int i = size - 1; i >= 0; i--)
        if (threads[rank][i].can_run()) blockIdx.x = b + rank, threadIdx.x = i, run(threads[rank][i]);
      if (!progress) return 1;
    }
  }
  return 0;
}

inline void move(void* to, const void* from, const void* global, int bytes) {
  if ((size_t)global % bytes) fprintf(stderr, "misaligned access of %d bytes\n", bytes), abort();
  memcpy(to, from, bytes);
}

}  // namespace emulator

inline void __syncwarp() { emulator::across_warp(0); }
inline void __syncthreads() { emulator::exchange(emulator::blocks[emulator::rank], threadIdx.x, 0); }
inline int __syncthreads_or(int x) {
  const auto* all = emulator::exchange(emulator::blocks[emulator::rank], threadIdx.x, x);
  for (int i = 0; i < blockDim.x; i++) if (all[i]) return 1;
  return 0;
}
template <class T> T __shfl_sync(unsigned, T x, int lane, int width = 32) {
  memcpy(&x, emulator::across_warp(x) + (threadIdx.x % 32 & -width) + (lane & (width - 1)), sizeof x);
  return x;
}
template <class T> T __shfl_xor_sync(unsigned all, T x, int mask) { return __shfl_sync(all, x, threadIdx.x ^ mask); }

#define COLLECTIVE(name, Type, step)           \
  inline Type name(unsigned, Type x) {         \
    const auto* all = emulator::across_warp(x); \
    Type result = 0;                           \
    for (int i = 0; i < 32; i++) {             \
      const Type other = all[i];               \
      step;                                    \
    }                                          \
    return result;                             \
  }
COLLECTIVE(__ballot_sync, unsigned, result |= unsigned(other != 0) << i)
COLLECTIVE(__match_any_sync, unsigned, result |= unsigned(other == x) << i)
COLLECTIVE(__reduce_add_sync, int, result += other)
COLLECTIVE(__reduce_or_sync, unsigned, result |= other)
COLLECTIVE(__reduce_and_sync, unsigned, result = i ? result & other : other)
COLLECTIVE(__reduce_max_sync, unsigned, result = other > result ? other : result)

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T atomicAdd(T* to, T x) { const T old = *to; return *to += x, old; }
inline unsigned atomicInc(unsigned* to, unsigned most) { const unsigned old = *to; return *to = old >= most ? 0 : old + 1, old; }
inline int atomicCAS(int* to, int expected, int x) { const int old = *to; return *to = old == expected ? x : old, old; }
inline int atomicExch(int* to, int x) { const int old = *to; return *to = x, old; }
template <class T> T atomicOr(T* to, T x) { const T old = *to; return *to |= x, old; }
template <class T> void atomicMax(T* to, T x) { *to = max(*to, x); }
template <class T> void atomicMin(T* to, T x) { *to = min(*to, x); }
template <class T> T __ldg(const T* from) { return *from; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned order) {
  const unsigned long long bytes = (unsigned long long)y << 32 | x;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> (order >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}
inline int __float2int_rn(float x) { return x != x ? 0 : int(rintf(fminf(fmaxf(x, -2e9f), 2e9f))); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline float f16_bits_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned round_to_f16_pair(float low, float high) {
  return __builtin_bit_cast(unsigned short, _Float16(low)) | __builtin_bit_cast(unsigned short, _Float16(high)) << 16;
}
inline unsigned round_to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline unsigned round_to_bf16_pair(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }
inline unsigned multiply_f16_pairs(unsigned a, unsigned b) {
  return round_to_f16_pair(f16_bits_to_float(a) * f16_bits_to_float(b), f16_bits_to_float(a >> 16) * f16_bits_to_float(b >> 16));
}
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float max_keeping_nan(float a, float b) { return a != a || a > b ? a : b; }
// The sign is that of the product, as on a GPU, so that code which relies on it fails here too.
inline unsigned max_abs_f32(unsigned a, unsigned b) { return max(a << 1, b << 1) >> 1 | (a ^ b) & 0x80000000; }
inline unsigned max_abs_f16_pairs(unsigned a, unsigned b) {
  return max_abs_f32(a << 16, b << 16) >> 16 | max_abs_f32(a & 0xffff0000, b & 0xffff0000);
}
inline unsigned max_abs_bf16_pairs(unsigned a, unsigned b) { return max_abs_f16_pairs(a, b); }
inline void prefetch_to_l2(const void*) {}
inline void prefetch_range_to_l2(const void*, unsigned) {}
inline float fast_reciprocal(float x) { return 1.f / x; }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
template <int BYTES> void load_through_l1(unsigned* w, const void* from, int wanted) {
  if (wanted) emulator::move(w, from, from, BYTES);
}
template <int BYTES> void load_past_l1(unsigned* w, const void* from, int wanted) {
  load_through_l1<BYTES>(w, from, wanted);
}
#define load_with_l2_prefetch load_past_l1
template <int BYTES> void store_words(void* to, const unsigned* w) { emulator::move(to, w, to, BYTES); }
inline void add_four_floats(float* to, const float* x) { for (int i = 0; i < 4; i++) to[i] += x[i]; }
template <class T> T* in_register(T* address) { return address; }
struct CachePolicy { static CachePolicy keep_if(bool) { return {}; } };
template <int BYTES> void store_with_policy(void* to, const unsigned* w, CachePolicy) { store_words<BYTES>(to, w); }
inline void count_up(int* count) { ++*count; }
inline int read_count(const int* count) { return emulator::yield(), *count; }

inline void pdl_launch_dependents() {}
inline void pdl_wait() {}
