// What every kernel uses: how one is declared, integer types, and arithmetic on sizes.
#pragma once

// Declares a kernel, with its launch bounds. runtime/signature.py reads the parameters that follow.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define NO_UNROLL PRAGMA(unroll 1)
#define UNROLL_BY(count) PRAGMA(unroll count)

using i64 = long long;
using u64 = unsigned long long;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B>
struct ConditionalType {
  using Type = A;
};
template <class A, class B>
struct ConditionalType<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Conditional = typename ConditionalType<FIRST, A, B>::Type;

constexpr int const_max(int a, int b) { return a > b ? a : b; }
constexpr int const_min(int a, int b) { return a < b ? a : b; }

template <class A, class B>
constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// Whether 0 <= index < size, by one comparison.
template <class Index>
constexpr bool in_range(Index index, i64 size) {
  return u64(index) < u64(size);
}

// Tells the launcher how much dynamic shared memory a kernel's struct takes. The size becomes part
// of a symbol's name, which runtime/compile.py reads from the binary.
template <int BYTES>
__device__ char shared_storage_bytes;
#define EXPORT_SHARED_SIZE(Storage) template __device__ char shared_storage_bytes<sizeof(Storage)>
