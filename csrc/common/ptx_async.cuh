// Inline PTX for cp.async, mbarriers and named barriers: what a warp-specialised kernel needs.
#pragma once

// The same memory as `dynamic_shared`, aligned for swizzled tiles.
extern __shared__ __align__(1024) unsigned char aligned_shared[];

inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies BYTES from global to shared memory. Without `predicate` it writes zeros and reads nothing.
// It takes no cache policy: with one, ptxas 13.0 can emit an illegal instruction.
template <int BYTES>
void cp_async(void* to, const void* from, bool predicate) {
  const int size = predicate ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(size), "n"(BYTES));
  }
}

inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but the latest PENDING of this thread's committed groups have landed.
template <int PENDING>
void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#if __CUDA_ARCH__ >= 900
#define MBARRIER_POLL "mbarrier.try_wait"
#else
#define MBARRIER_POLL "mbarrier.test_wait"
#endif

// A barrier in shared memory. Its phases alternate in parity, starting with 0.
struct Mbarrier {
  unsigned long long state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once this thread's earlier cp.async copies have landed.
  void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Returns once the phase of this parity is complete.
  void wait(int phase) {
    asm volatile("{.reg .pred p; AGAIN: " MBARRIER_POLL
                 ".parity.shared.b64 p, [%0], %1;"
                 "@!p bra AGAIN;}" ::"r"(shared_address(this)),
                 "r"(phase)
                 : "memory");
  }

  // Whether `wait(phase)` would return at once.
  bool test_wait(int phase) {
    int complete;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
        "selp.s32 %0, 1, 0, p;}"
        : "=r"(complete)
        : "r"(shared_address(this)), "r"(phase)
        : "memory");
    return complete;
  }
};

// Through a shuffle, so that the compiler knows it to be uniform.
inline int warpgroup_id() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// A named barrier for COUNT neighbouring warpgroups.
template <int COUNT = 1>
void sync_warpgroups() {
  asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.x / (128 * COUNT) + 1), "n"(128 * COUNT)
               : "memory");
}

// The same, returning whether `x` holds in any of their threads.
template <int COUNT>
bool sync_warpgroups_or(bool x) {
  int any = x;
  asm volatile(
      "{.reg .pred p; setp.ne.s32 p, %0, 0; bar.red.or.pred p, %1, %2, p;"
      "selp.s32 %0, 1, 0, p;}"
      : "+r"(any)
      : "r"(threadIdx.x / (128 * COUNT) + 1), "n"(128 * COUNT)
      : "memory");
  return any;
}

// Orders this thread's accesses to shared memory before those of wgmma and TMA.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// These move registers from the producer warpgroup of a block to its consumers.
template <int COUNT>
void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
