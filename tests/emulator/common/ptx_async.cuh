// Stands in for csrc/common/ptx_async.cuh. A copy lands at once, and a waiting thread yields.
#pragma once
#include "common/ptx.cuh"

#define aligned_shared dynamic_shared

template <int BYTES> void cp_async(void* to, const void* from, bool wanted) {
  if (wanted) emulator::move(to, from, from, BYTES);
  else memset(to, 0, BYTES);
}
inline void cp_async_commit() {}
template <int PENDING> void cp_async_wait() {}
inline void cp_async_wait_all() {}

struct Mbarrier {
  short arrivals, pending;
  int phase : 2, bytes : 30;

  void settle() {
    if (!pending && !bytes) pending = arrivals, phase = !phase;
    emulator::progress = true;
  }
  void init(int count) { arrivals = pending = count, phase = bytes = 0; }
  void arrive() { pending--, settle(); }
  void arrive_after_cp_async() { arrive(); }
  bool test_wait(int parity) { return phase != parity; }
  void wait(int parity) {
    while (phase == parity) emulator::yield();
    emulator::progress = true;
  }
};

inline int warpgroup_id() { return threadIdx.x / 128; }
template <int COUNT> bool sync_warpgroups_or(bool x) {
  auto& barrier = emulator::warpgroups[emulator::rank][threadIdx.x / (128 * COUNT)];
  barrier.members = 128 * COUNT;
  const auto* all = emulator::exchange(barrier, threadIdx.x % barrier.members, x);
  for (int i = 0; i < 128 * COUNT; i++) if (all[i]) return true;
  return false;
}
template <int COUNT = 1> void sync_warpgroups() { sync_warpgroups_or<COUNT>(false); }
inline void fence_async_proxy() {}
template <int COUNT> void setmaxnreg_dec() {}
template <int COUNT> void setmaxnreg_inc() {}
