// One channel's convolution. All three kernels use it, so they round alike.
// It takes Element, Weight, Bias, WIDTH and SILU from the kernel's Config.
#pragma once
#include "common/tensor.cuh"

constexpr int THREADS = 128;
constexpr int WIDTH = Config::WIDTH;
using Element = Config::Element;

// As `Filter` in delta/inputs.py. The bias may be absent.
struct Filter {
  Strided<const Config::Weight, 2> weight;
  Strided<const Config::Bias, 1> bias;
};

inline float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp(-x)); }

struct Channel {
  float weights[WIDTH];
  float bias;
  float window[WIDTH] = {};  // the latest inputs, the oldest first

  void load(const Filter& filter, i64 channel) {
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
      weights[i] = to_float(filter.weight(channel, i));
    }
    bias = filter.bias.data ? to_float(filter.bias(channel)) : 0.f;
  }

  // The first token of a sequence finds only zeros before it.
  void push(float x, bool is_first) {
    UNROLL
    for (int i = 0; i < WIDTH - 1; i++) {
      window[i] = is_first ? 0.f : window[i + 1];
    }
    window[WIDTH - 1] = x;
  }

  float sum() const {
    float total = bias;
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
      total = fmaf(weights[i], window[i], total);
    }
    return total;
  }

  float output() const {
    const float total = sum();
    return Config::SILU ? __fmul_rn(total, sigmoid(total)) : total;
  }

  // The output's derivative by the sum.
  float slope() const {
    const float total = sum(), gate = sigmoid(total);
    return Config::SILU ? gate * fmaf(total, 1.f - gate, 1.f) : 1.f;
  }
};
