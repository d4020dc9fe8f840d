// Tiles in shared memory, and the pipeline that passes them from producer warps to consumers.
#pragma once
#include "common/ptx_mma.cuh"
#include "common/warp.cuh"

// Rows of 128 bytes, with the 128-byte swizzle of TMA and wgmma: each row's 16-byte pieces are
// permuted, so that a column spans all the banks.
template <int HEIGHT>
struct alignas(1024) SwizzledTile {
  // What moves a wgmma descriptor on by one whole tile.
  static constexpr int DESCRIPTOR_STRIDE = HEIGHT * 128 / 16;
  unsigned char bytes[HEIGHT * 128];

  unsigned char* at(int row, int byte) { return bytes + row * 128 + (byte ^ row % 8 * 16); }
};

// A circular buffer's barriers: `full` once a stage has landed, `empty` once it has been used.
template <int STAGE_COUNT>
struct Pipeline {
  Mbarrier full[STAGE_COUNT];
  Mbarrier empty[STAGE_COUNT];

  void init(int producer_arrivals, int consumer_arrivals) {
    for (int i = 0; i < STAGE_COUNT; i++) {
      full[i].init(producer_arrivals);
      empty[i].init(consumer_arrivals);
    }
  }
};

// Where one producer or consumer is in the pipeline.
template <int STAGE_COUNT>
struct PipelineState {
  Pipeline<STAGE_COUNT>& pipeline;
  int stage = 0;
  int phase = 0;

  Mbarrier& full() { return pipeline.full[stage]; }
  Mbarrier& empty() { return pipeline.empty[stage]; }

  void advance() {
    if (++stage == STAGE_COUNT) {
      stage = 0;
      phase ^= 1;
    }
  }

  void producer_acquire() { empty().wait(phase ^ 1); }

  // The stage is full once the cp.async copies of all its producers have landed.
  void producer_commit() {
    full().arrive_after_cp_async();
    advance();
  }

  void consumer_wait() { full().wait(phase); }

  // Each consumer warp arrives once.
  void consumer_release() {
    __syncwarp();
    if (lane_id() == 0) {
      empty().arrive();
    }
    advance();
  }
};

// The most stages, up to LIMIT, for which Storage<stages> fits in BYTES.
template <template <int> class Storage, int BYTES, int LIMIT>
constexpr int stages_that_fit() {
  if constexpr (LIMIT == 1 || sizeof(Storage<LIMIT>) <= BYTES) {
    return LIMIT;
  } else {
    return stages_that_fit<Storage, BYTES, LIMIT - 1>();
  }
}

template <class T, int N>
void fence_operand(T (&x)[N]) {
  UNROLL
  for (int i = 0; i < N; i++) {
    fence_operand(x[i]);
  }
}
