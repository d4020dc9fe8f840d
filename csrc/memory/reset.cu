// Copies one bank into some rows of a pool. One warp for each slot of each head of each row.
// Macros: Bank (the pool's type), Value (the bank's), Row.
#include "memory/place.cuh"

KERNEL(128)
reset(Strided<Bank, 3> pool, Strided<const Row, 1> rows, Strided<const Value, 3> bank, i64 total, i64 pool_rows, int H,
      int S, int D) {
  for (i64 job = warp_index(); job < total; job += gridDim.x * WARPS) {
    const int slot = job % S, h = job / S % H, home = home_of(rows(job / S / H), pool_rows, -1);
    if (home < 0) continue;
    _Pragma("unroll 8") for (int column = lane_index(); column < D; column += 32)
      pool.at(home, h, slot)[column] = from_float<Bank>(to_float(bank(h, slot, column)));
  }
}
