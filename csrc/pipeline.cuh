// Tiles in shared memory, and the ring that passes them from loading warps to multiplying ones.
#pragma once
#include <ptx_matrix.cuh>

// Rows of 128 bytes. Each row's 16-byte pieces are permuted, so that a column spans all the banks.
template <int HEIGHT> struct alignas(1024) Panel {
  unsigned char bytes[HEIGHT * 128];
  unsigned char* at(int row, int byte) { return bytes + row * 128 + (byte ^ row % 8 * 16); }
};

template <int DEPTH> struct Ring {
  Barrier full[DEPTH], empty[DEPTH];
  void init(int loaders, int consumers) {
    for (int i = 0; i < DEPTH; i++) full[i].init(loaders), empty[i].init(consumers);
  }
};

// Where one side is in the ring.
template <int DEPTH> struct Cursor {
  Ring<DEPTH>& ring;
  int stage = 0, lap = 0;

  Barrier& full() { return ring.full[stage]; }
  Barrier& empty() { return ring.empty[stage]; }
  void wait_until_full() { full().wait(lap); }
  void wait_until_empty() { empty().wait(lap ^ 1); }
  void advance() {
    if (++stage == DEPTH) stage = 0, lap ^= 1;
  }
  // Each consuming warp counts once.
  void release() {
    __syncwarp();
    if (lane_index() == 0) empty().arrive();
    advance();
  }
};

template <class T, int N> void pin(T (&x)[N]) {
  UNROLL for (int i = 0; i < N; i++) pin(x[i]);
}
