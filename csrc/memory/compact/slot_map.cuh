// Finds a slot's row for the sweeps over long chunks, in a dense pool or in a compact one.
//
// Macros: Bank (a type); COMPACT (whether `banks` is a heap, with a stride only between its rows).
#pragma once
#include "memory/compact/places.cuh"

// Both are absent for a dense pool.
struct SlotMap {
  Strided<const int, 3> places;    // [P, H, S]
  Strided<const Bank, 2> initial;  // [H, S, D]

  // A slot that the row has not written is only read.
  template <class T>
  T* row(const Strided<T, 3>& banks, int bank, int h, int slot) const {
    if constexpr (COMPACT) {
      const int place = places(bank, h, slot);
      return place < 0 ? (T*)initial.at(h, slot) : banks.at(0, 0, place);
    }
    return banks.at(bank, h, slot);
  }
};
