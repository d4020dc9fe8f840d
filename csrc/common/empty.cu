// Does nothing. The driver needs a kernel to say how many clusters would run at once.
#include "common/base.cuh"

KERNEL(32)
empty(int unused) {}
