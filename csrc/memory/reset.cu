// Copies one bank into some rows of a pool.
// A warp takes one slot of one head of one row. Bound by GPU memory.
//
// Macros: Bank (the pool's type), Value (the bank's), Row.
#include "common/sequence.cuh"

KERNEL(128)
reset_rows(Strided<Bank, 3> pool, Strided<const Row, 1> rows, Strided<const Value, 3> bank,
           i64 jobs, i64 pool_rows, int H, int S, int D) {
  for (i64 job = global_warp_id(); job < jobs; job += gridDim.x * WARPS_PER_BLOCK) {
    const int slot = job % S;
    const int h = job / S % H;
    const int row = bank_of_row(rows(job / S / H), pool_rows, -1);
    if (row < 0) {
      continue;
    }
    UNROLL_BY(8)
    for (int column = lane_id(); column < D; column += 32) {
      pool.at(row, h, slot)[column] = from_float<Bank>(to_float(bank(h, slot, column)));
    }
  }
}
