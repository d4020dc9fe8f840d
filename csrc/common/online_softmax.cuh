// Online softmax: a row's running maximum, and the sum of its exponentials relative to that.
#pragma once
#include "common/numeric.cuh"

// Where a running maximum starts: minus infinity less itself would be NaN.
constexpr float LOWEST_SCORE = -3.4e38f;

enum class Exponential { NATURAL, BASE_2 };

template <Exponential BASE>
struct OnlineSoftmax {
  float maximum = LOWEST_SCORE;
  float sum = 0.f;

  // The unnormalised probability of a score.
  float weight(float score) const { return exponential(score - maximum); }

  // Counts a score in the sum, and returns its weight.
  float add(float score) {
    const float added = weight(score);
    sum += added;
    return added;
  }

  // Returns the factor that corrects whatever was weighted under the old maximum.
  float rescale_to(float new_maximum) {
    const float factor = exponential(maximum - new_maximum);
    maximum = new_maximum;
    sum *= factor;
    return factor;
  }

  float raise_maximum(float score) { return rescale_to(fmaxf(maximum, score)); }

  static float exponential(float x) {
    return BASE == Exponential::NATURAL ? fast_exp(x) : fast_exp2(x);
  }
};
