// Stores new keys and values in their slots of the paged cache.
// Each thread moves eight elements of one head. Bound by GPU memory.
//
// Macros: Value (the type given), Cache, Slot.
#include "common/e4m3.cuh"
#include "common/tensor.cuh"

constexpr int THREADS = 256;
constexpr int VEC = 8;

inline const float* scale_at(const Strided<const float, 2>& scales, i64 token, int head) {
  return scales.data ? scales.at(token, head) : nullptr;
}

// With a `value_size` of 0, V is a view of K and has nothing of its own to store.
KERNEL(THREADS)
append_kv(Strided<Cache, 3> k_cache, Strided<Cache, 3> v_cache, Strided<const Value, 2> k,
          Strided<const Value, 2> v, Strided<const Slot, 1> slots, Strided<const float, 2> k_scale,
          Strided<const float, 2> v_scale, i64 tokens, int heads, int key_size, int value_size,
          int page_size, i64 capacity) {
  const int vectors = (key_size + value_size) / VEC;  // of one head
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 token = index / (heads * vectors);
  const int within_token = index - token * heads * vectors;
  const int head = within_token / vectors;
  const bool is_key = within_token % vectors * VEC < key_size;
  const int column = within_token % vectors * VEC - (is_key ? 0 : key_size);
  pdl_launch_dependents();
  pdl_wait();
  if (token >= tokens) {
    return;
  }

  Vec<Value, VEC> given;
  given.load_streaming((is_key ? k.at(token, head) : v.at(token, head)) + column);
  const float* scale = is_key ? scale_at(k_scale, token, head) : scale_at(v_scale, token, head);
  const i64 slot = slots(token);
  const i64 page = slot / page_size;
  const i64 offset = slot - page * page_size;
  float x[VEC];
  UNROLL
  for (int i = 0; i < VEC; i++) {
    x[i] = scale ? given[i] / *scale : given[i];
  }
  if (slot < 0 || slot >= capacity) {
    return;
  }

  Cache* to = (is_key ? k_cache.at(page, offset, head) : v_cache.at(page, offset, head)) + column;
  if constexpr (is_same<Cache, e4m3>) {
    store_e4m3<VEC>((e4m3*)to, x);
  } else {
    Vec<Value, VEC>::store((Value*)to, x);
  }
}
