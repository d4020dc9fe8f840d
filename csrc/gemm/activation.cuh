// What a quantiser can compute as it reads, so that no pass has to store it first.
#pragma once
#include "common/numeric.cuh"

// As in gemm/inputs.py. Each says what a quantiser's `x`, `second` and `third` are.
enum Activation {
  IDENTITY,
  RMS_NORM,         // x, the norm's weight
  SCALED,           // x, a factor for each column, one for each row
  SWIGLU,           // gate, up
  SWIGLU_BACKWARD,  // the result's gradient, gate, up. It gives gate's gradient, and then up's.
};

inline float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp(-x)); }

inline float swiglu(float gate, float up) { return gate * sigmoid(gate) * up; }

inline float silu_derivative(float gate) {
  const float s = sigmoid(gate);
  return s * (1.f + gate * (1.f - s));
}
