// Zeroes the tile counter of matmul.cu. Unlike a memset, this lets that kernel start by PDL.
#include "common/base.cuh"
#include "common/ptx.cuh"

KERNEL(32)
reset_counter(int* counter) {
  pdl_launch_dependents();
  pdl_wait();
  if (threadIdx.x == 0) {
    *counter = 0;
  }
}
