// Inline PTX for copies that run behind the threads, and for waiting on them and on each other.
#pragma once

extern __shared__ __align__(1024) unsigned char aligned_shared[];

inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies BYTES from global to shared memory, or writes zeros without reading unless `wanted`.
// It takes no cache policy: with one, ptxas 13.0 can emit an illegal instruction.
template <int BYTES> void copy_async(void* to, const void* from, bool wanted) {
  const int size = wanted ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size), "n"(BYTES));
}
inline void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A barrier in shared memory. Its phases alternate in parity, starting with 0.
struct Barrier {
  unsigned long long state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  void arrive_after_own_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Returns once the current phase is no longer of this parity.
  void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
    asm volatile("{.reg .pred p; AGAIN: mbarrier." POLL ".parity.shared.b64 p, [%0], %1; @!p bra AGAIN;}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
  bool has_passed(int parity) {
    int passed;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.s32 %0, 1, 0, p;}"
                 : "=r"(passed) : "r"(shared_address(this)), "r"(parity) : "memory");
    return passed;
  }
};

inline int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Barriers for COUNT neighbouring warpgroups.
template <int COUNT = 1> void sync_warpgroups() {
  asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.x / (128 * COUNT) + 1), "n"(128 * COUNT) : "memory");
}
template <int COUNT> bool any_in_warpgroups(bool x) {
  int any = x;
  asm volatile("{.reg .pred p; setp.ne.s32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.s32 %0, 1, 0, p;}"
               : "+r"(any) : "r"(threadIdx.x / (128 * COUNT) + 1), "n"(128 * COUNT) : "memory");
  return any;
}

// A kernel launched with `early` starts before the previous one ends. Until it has waited, it may
// touch global memory only to prefetch.
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Orders this thread's accesses to shared memory before those of wgmma and the copy engine.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Shift registers between the warpgroups of a block.
template <int COUNT> void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
