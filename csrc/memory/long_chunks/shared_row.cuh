// A row of a dense matrix, which one warp fills in shared memory from scattered terms.
#pragma once
#include "common/tensor.cuh"
#include "common/warp.cuh"

struct SharedRow {
  float* values;
  int width;  // a multiple of 128

  // It starts as zeros. The launch gives each warp `room` floats of dynamic shared memory.
  SharedRow(int room, int width)
      : values((float*)dynamic_shared + threadIdx.x / 32 * room), width(width) {
    for (int j = lane_id() * 4; j < width; j += 128) {
      *(float4*)(values + j) = {};
    }
    __syncwarp();
  }

  float sum_of_squares() const {
    float sum = 0.f;
    for (int j = lane_id() * 4; j < width; j += 128) {
      const float4 x = *(const float4*)(values + j);
      sum += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    }
    return warp_sum(sum);
  }

  // Times both factors, whose own product might overflow.
  template <class T>
  void store(T* to, float factor, float gain = 1.f) const {
    for (int j = lane_id() * 4; j < width; j += 128) {
      const float4 x = *(const float4*)(values + j);
      const float scaled[] = {x.x * factor * gain, x.y * factor * gain, x.z * factor * gain,
                              x.w * factor * gain};
      Vec<T, 4>::store(to + j, scaled);
    }
  }
};
