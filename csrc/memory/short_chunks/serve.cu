// The forward sweep of forward.cuh for serving: it updates `pool [P, H, S, D]` in place.
//
// Macros: those that Chunking and Slab read; Value, Bank, Offset (types); COMPACT (`pool` is a
// heap, with a stride only between its rows).
#include "memory/short_chunks/forward.cuh"

// Every slot that the sweep writes is in the heap already, so only a gather meets the others.
struct HeapState : PoolState<Bank> {
  const Bank* first_initial_row;
  i64 initial_stride;

  const Bank* rounded_row(int slot) const {
    return slot < NO_SLOT ? first_initial_row + flip_initial(slot) * initial_stride
                          : PoolState::rounded_row(slot);
  }
};

EXPORT_SHARED_SIZE(ForwardStorage<PoolState<Bank>>);

// `initial [H, S, D]` is absent for a dense pool.
KERNEL(THREADS, 1)
sweep_in_pool(Shape shape, Workers workers, Tables tables, Values values, Strided<Bank, 3> pool,
              Strided<const Bank, 2> initial) {
  const Block block(shape);
  const Columns columns(block.slab, shape.D);
  block.for_each_sequence(shape, workers, [&](const Span& sequence, int bank) {
    PoolState<Bank> state = {pool.at(bank, block.h) + columns.first, pool.strides[2], columns};
    if constexpr (COMPACT) {
      HeapState in_heap = {state, initial.at(block.h) + columns.first, initial.strides[1]};
      sweep_sequence(in_heap, sequence, shape, tables, values);
    } else {
      sweep_sequence(state, sequence, shape, tables, values);
    }
  });
}
