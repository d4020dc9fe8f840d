// Number types, tensor views and warp collectives.
#pragma once
#include <ptx.cuh>

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using i64 = long long;
using u64 = unsigned long long;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct e4m3 { unsigned char bits; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool FIRST, class A, class B> struct Chooser { using Type = A; };
template <class A, class B> struct Chooser<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Choice = typename Chooser<FIRST, A, B>::Type;

constexpr unsigned ALL_LANES = ~0u;
constexpr int at_least(int x, int low) { return x < low ? low : x; }
constexpr int at_most(int x, int high) { return x > high ? high : x; }

inline float not_a_number() { return __uint_as_float(0x7fc00000u); }
inline float minus_infinity() { return __uint_as_float(0xff800000u); }
inline bool is_finite(float x) { return fabsf(x) < __uint_as_float(0x7f800000u); }

// The element in one half of a 32-bit word, and the word that holds two elements.
inline float unpack(float, unsigned word, int) { return __uint_as_float(word); }
inline float unpack(f16, unsigned word, int half) { return f16_bits_to_float(word >> 16 * half); }
inline float unpack(bf16, unsigned word, int half) { return __uint_as_float(half ? word & 0xffff0000u : word << 16); }
inline unsigned pack(float, float x, float) { return __float_as_uint(x); }
inline unsigned pack(f16, float low, float high) { return round_to_f16_pair(low, high); }
inline unsigned pack(bf16, float low, float high) { return round_to_bf16_pair(low, high); }

inline float to_float(float x) { return x; }
template <class T> float to_float(T x) { return unpack(x, x.bits, 0); }
template <class T> T from_float(float x) { return {(unsigned short)pack(T{}, x, 0.f)}; }
template <> inline float from_float<float>(float x) { return x; }
template <class T> void assign(T& to, float x) { to = from_float<T>(x); }
inline float fast_exp(float x) { return fast_exp2(x * 1.4426950408889634f); }

// N neighbouring elements, moved by one access and unpacked only when used. Zeros unless loaded.
template <class T, int N> struct Vec {
  static constexpr int BYTES = N * sizeof(T), PER_WORD = 4 / sizeof(T), WORDS = at_least(BYTES / 4, 1);
  unsigned words[WORDS] = {};

  float operator[](int i) const { return unpack(T{}, words[i / PER_WORD], i % PER_WORD); }
  void load(const T* from, bool wanted = true) { load_reused<BYTES>(words, from, wanted); }
  // Past L1, for memory that this SM will not want again.
  void load_once(const T* from, bool wanted = true) { load_streamed<BYTES>(words, from, wanted); }
  void set(const float* x) {
    UNROLL for (int i = 0; i < WORDS; i++) words[i] = pack(T{}, x[i * PER_WORD], x[at_most(i * PER_WORD + 1, N - 1)]);
  }
  static void store(T* to, const float* x) {
    Vec rounded;
    rounded.set(x), store_words<BYTES>(to, rounded.words);
  }
};

// The first N dimensions of a tensor, with strides in elements.
template <class T, int N> struct Strided {
  T* data;
  i64 strides[N];

  template <class... Index> T* at(Index... index) const {
    i64 offset = 0;
    int dim = 0;
    ((offset += index * strides[dim++]), ...);
    return data + offset;
  }
  template <class... Index> T& operator()(Index... index) const { return *at(index...); }
};

constexpr int WARPS = 4;  // in a block launched by `warps()` in runtime/cuda.py
inline int lane_index() { return threadIdx.x % 32; }
inline unsigned warp_index() { return blockIdx.x * WARPS + threadIdx.x / 32; }
inline unsigned lanes_below() { return (1u << lane_index()) - 1; }
inline unsigned ballot(bool x) { return __ballot_sync(ALL_LANES, x); }
template <class T> T from_lane(T x, int lane) { return __shfl_sync(ALL_LANES, x, lane); }
template <class T> T* from_lane(T* x, int lane) { return (T*)from_lane((u64)x, lane); }
template <class T> T from_xor(T x, int mask) { return __shfl_xor_sync(ALL_LANES, x, mask); }

// Sums each x[i] over the lanes that are equal modulo ACROSS. Every exchange halves what a lane
// keeps, so it ends with FOLDED<N, ACROSS> sums in x[0], x[1], ..., those from fold_start() on.
template <int N, int ACROSS> constexpr int FOLDED = at_least(N * ACROSS / 32, 1);
template <int N, int ACROSS> int fold_start() { return lane_index() / ACROSS * ACROSS * N / 32; }
template <int N, int ACROSS, int STEP = 16> void fold(float* x) {
  if constexpr (STEP >= ACROSS) {
    const bool upper = lane_index() & STEP;
    UNROLL for (int i = 0; i < N / 2; i++)
      x[i] = (upper ? x[i + N / 2] : x[i]) + from_xor(upper ? x[i] : x[i + N / 2], STEP);
    if constexpr (N == 1) x[0] += from_xor(x[0], STEP);
    fold<at_least(N / 2, 1), ACROSS, STEP / 2>(x);
  }
}

// Inclusive sums across the lanes that restart at each `first`. `carry` joins successive calls.
template <class T> T running_sum(T x, bool first, T& carry) {
  const int lane = lane_index();
  const unsigned starts = ballot(first) & (lanes_below() * 2 + 1);
  const int reach = starts ? lane - (31 - __clz(starts)) : lane;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const T earlier = from_lane(x, lane - step);
    if (step <= reach) x += earlier;
  }
  if (!starts) x += carry;
  carry = from_lane(x, 31);
  return x;
}
