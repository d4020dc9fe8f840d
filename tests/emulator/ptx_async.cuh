// Stands in for csrc/ptx_async.cuh. A copy lands at once, and a waiting thread yields.
#pragma once
#include <ptx.cuh>

#define aligned_shared dynamic_shared

template <int BYTES> void copy_async(void* to, const void* from, bool wanted) {
  if (wanted) emulator::move(to, from, from, BYTES);
  else memset(to, 0, BYTES);
}
inline void wait_for_own_copies() {}

struct Barrier {
  short arrivals, pending;
  int phase : 2, bytes : 30;

  void settle() {
    if (!pending && !bytes) pending = arrivals, phase = !phase;
    emulator::progress = true;
  }
  void init(int count) { arrivals = pending = count, phase = bytes = 0; }
  void arrive() { pending--, settle(); }
  void arrive_after_own_copies() { arrive(); }
  bool has_passed(int parity) { return phase != parity; }
  void wait(int parity) {
    while (phase == parity) emulator::yield();
    emulator::progress = true;
  }
};

inline int warpgroup_index() { return threadIdx.x / 128; }
template <int COUNT> bool any_in_warpgroups(bool x) {
  auto& barrier = emulator::warpgroups[emulator::rank][threadIdx.x / (128 * COUNT)];
  barrier.members = 128 * COUNT;
  const auto* all = emulator::exchange(barrier, threadIdx.x % barrier.members, x);
  for (int i = 0; i < 128 * COUNT; i++) if (all[i]) return true;
  return false;
}
template <int COUNT = 1> void sync_warpgroups() { any_in_warpgroups<COUNT>(false); }
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}
inline void fence_async_proxy() {}
template <int COUNT> void lower_registers() {}
template <int COUNT> void raise_registers() {}
