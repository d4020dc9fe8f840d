// Stores new keys and values in their slots. Each thread moves eight elements of one head.
// Bound by GPU memory. Macros: Value, Cache, Slot.
#include <ptx_async.cuh>

#include "e4m3.cuh"

// With a `value_size` of 0, V is a view of K and has nothing of its own to store.
KERNEL(256)
append(Strided<Cache, 3> k_cache, Strided<Cache, 3> v_cache, Strided<const Value, 2> k, Strided<const Value, 2> v,
       Strided<const Slot, 1> slots, Strided<const float, 2> k_scale, Strided<const float, 2> v_scale, i64 tokens,
       int heads, int key_size, int value_size, int page_size, i64 capacity) {
  const int pieces = (key_size + value_size) / 8;
  const i64 index = i64(blockIdx.x) * 256 + threadIdx.x, token = index / (heads * pieces);
  const int rest = index - token * heads * pieces, head = rest / pieces;
  const bool is_key = rest % pieces * 8 < key_size;
  const int column = rest % pieces * 8 - (is_key ? 0 : key_size);
  let_next_kernel_start(), wait_for_previous_kernel();
  if (token >= tokens) return;

  Vec<Value, 8> given;
  given.load_once((is_key ? k.at(token, head) : v.at(token, head)) + column);
  const float* scale = is_key ? (k_scale.data ? k_scale.at(token, head) : nullptr)
      : (v_scale.data ? v_scale.at(token, head) : nullptr);
  const i64 slot = slots(token), page = slot / page_size, offset = slot - page * page_size;
  float x[8];
  UNROLL for (int i = 0; i < 8; i++) x[i] = scale ? given[i] / *scale : given[i];
  if (slot < 0 || slot >= capacity) return;
  Cache* to = (is_key ? k_cache.at(page, offset, head) : v_cache.at(page, offset, head)) + column;
  if constexpr (sizeof(Cache) == 1) store_e4m3<8>((e4m3*)to, x);
  else Vec<Value, 8>::store((Value*)to, x);
}
