// The forward sweep of forward.cuh for training: it leaves `banks [B, H, S, D]` as they are.
// `final_banks` is absent, or starts as a copy of them.
//
// Macros: those that Chunking and Slab read; Value, Bank, Offset (types).
#include "memory/short_chunks/forward.cuh"
#include "memory/short_chunks/scratch_state.cuh"

// The bits of the ScratchState follow it.
using SharedStorage = ForwardStorage<ScratchState<Value>>;
EXPORT_SHARED_SIZE(SharedStorage);

KERNEL(THREADS, 1)
sweep_in_scratch(Shape shape, Workers workers, Tables tables, Values values,
                 Strided<const Value, 3> banks, Strided<Bank, 3> final_banks,
                 CopyPair<Value>* scratch) {
  const Block block(shape);
  const Columns columns(block.slab, shape.D);
  ScratchState<Value> state(scratch, dynamic_shared + sizeof(SharedStorage), shape.S, columns);
  block.for_each_sequence(shape, workers, [&](const Span& sequence, int bank) {
    state.reset(banks, bank, block.h);
    sweep_sequence(state, sequence, shape, tables, values);
    if (final_banks.data) {
      const auto store = [&](int slot, const TeamRow& row, int) {
        if (slot != NO_SLOT) {
          store_row(final_banks.at(bank, block.h, slot) + columns.first, row, columns);
        }
      };
      state.for_each_copy([](int) { return 0; }, store);
    }
  });
}
