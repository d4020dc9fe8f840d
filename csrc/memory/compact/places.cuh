// How a compact pool says where a slot's values lie. memory/pools/compact.py describes the pool.
#pragma once
#include "common/tensor.cuh"

// An entry of a row's map is a place in the heap, or one of these.
constexpr int UNWRITTEN = -1;
constexpr int CLAIMED = -2;  // only within a call: the slot needs a place

// Where the decode kernel finds one of a token's slots.
struct Source {
  static constexpr int INITIAL = -1;  // in the initial bank, and it is not to be stored
  static constexpr int REFUSED = -2;  // nowhere, since the request is not served

  // A slot's first write reads the initial bank, and stores to a place. Any other code is a place.
  static int first_write(int place) { return -3 - place; }

  int code;

  bool is_in_heap() const { return code >= 0; }
  bool has_place() const { return code != INITIAL && code != REFUSED; }
  int place() const { return is_in_heap() ? code : -3 - code; }
};
