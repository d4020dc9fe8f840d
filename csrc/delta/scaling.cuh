// What is done to queries and keys before the rule.
#pragma once
#include "common/numeric.cuh"

constexpr float NORM_EPS = 1e-6f;

// As `Scaling` in delta/inputs.py.
struct Scaling {
  float scale;
  int normalize;

  // What a query or key is multiplied by, apart from the scale.
  float norm(float sum_of_squares) const {
    return normalize ? rsqrtf(sum_of_squares + NORM_EPS) : 1.f;
  }
};
