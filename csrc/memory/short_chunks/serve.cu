// The forward sweep of forward.cuh for serving: it updates `pool [P, H, S, D]` in place.
//
// Macros: those that Chunking and Slab read; Value, Bank, Offset (types).
#include "memory/short_chunks/forward.cuh"

EXPORT_SHARED_SIZE(ForwardStorage<PoolState<Bank>>);

KERNEL(THREADS, 1)
sweep_in_pool(Shape shape, Workers workers, Tables tables, Values values, Strided<Bank, 3> pool) {
  const Block block(shape);
  const Columns columns(block.slab, shape.D);
  block.for_each_sequence(shape, workers, [&](const Span& sequence, int bank) {
    PoolState<Bank> state = {pool.at(bank, block.h) + columns.first, pool.strides[2], columns};
    sweep_sequence(state, sequence, shape, tables, values);
  });
}
