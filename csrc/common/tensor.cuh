// Views of global memory: strided tensors, and vectors that move in one access.
#pragma once
#include "common/numeric.cuh"

// The first N dimensions of a tensor, with strides in elements. An absent tensor has no `data`.
template <class T, int N>
struct Strided {
  T* data;
  i64 strides[N];

  template <class... Index>
  T* at(Index... index) const {
    i64 offset = 0;
    int dim = 0;
    ((offset += index * strides[dim++]), ...);
    return data + offset;
  }

  template <class... Index>
  T& operator()(Index... index) const {
    return *at(index...);
  }
};

// The addresses of N tensors, any of which may be absent.
template <class T, int N>
struct Several {
  T* data[N];
};

// N neighbouring elements, moved by one access and unpacked only when used. Zeros unless loaded.
template <class T, int N>
struct Vec {
  static constexpr int BYTES = N * sizeof(T);
  static constexpr int PER_WORD = 4 / sizeof(T);
  static constexpr int WORDS = const_max(BYTES / 4, 1);
  unsigned words[WORDS] = {};

  float operator[](int i) const { return unpack<T>(words[i / PER_WORD], i % PER_WORD); }

  void load(const T* from, bool predicate = true) {
    load_through_l1<BYTES>(words, from, predicate);
  }

  // For memory that this SM will not want again.
  void load_streaming(const T* from, bool predicate = true) {
    load_past_l1<BYTES>(words, from, predicate);
  }

  void set(const float* x) {
    UNROLL
    for (int i = 0; i < WORDS; i++) {
      words[i] = pack<T>(x[i * PER_WORD], x[const_min(i * PER_WORD + 1, N - 1)]);
    }
  }

  // Rounded, if that type is narrower.
  template <class Other>
  Vec<Other, N> as() const {
    if constexpr (is_same<Other, T>) {
      return *this;
    } else {
      float x[N];
      UNROLL
      for (int i = 0; i < N; i++) {
        x[i] = (*this)[i];
      }
      Vec<Other, N> converted;
      converted.set(x);
      return converted;
    }
  }

  static void store(T* to, const float* x) {
    Vec rounded;
    rounded.set(x);
    store_words<BYTES>(to, rounded.words);
  }
};
