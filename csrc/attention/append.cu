// Stores new keys and values in their slots of the paged cache. With ROTARY it first applies rotary
// position embedding (RoPE) to the keys, and to the queries, which go to `rotated_q`.
// Each thread moves eight elements of one head. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Cache = PLANNED;                   // of the keys and values in the cache
  using Slot = PLANNED;                    // of `slots`
  using Value = PLANNED;                   // of the new keys and values
  static constexpr bool ROTARY = PLANNED;  // whether it applies rotary embeddings first
};

#include "common/e4m3.cuh"
#include "common/tensor.cuh"

constexpr int THREADS = 256;
constexpr int VEC = 8;

// RoPE pairs column i with i + `rotary_half`, and leaves those past twice that as they are.
struct AppendShape {
  int heads, key_size, value_size, query_heads, rotary_half, page_size;
};

// What one thread moves. A token has its KV heads, each a key and a value, and then its queries.
struct Piece {
  i64 token;
  int head;
  int column;
  bool is_query;
  bool is_value;

  explicit Piece(const AppendShape& shape) {
    const int of_kv_head = shape.key_size + shape.value_size;
    const int of_kv = shape.heads * of_kv_head;
    const int of_token = of_kv + shape.query_heads * shape.key_size;
    const i64 element = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
    token = element / of_token;
    const int within = element - token * of_token;
    is_query = Config::ROTARY && within >= of_kv;
    head = is_query ? (within - of_kv) / shape.key_size : within / of_kv_head;
    column = is_query ? (within - of_kv) % shape.key_size : within % of_kv_head;
    is_value = column >= shape.key_size;
    column -= is_value ? shape.key_size : 0;
  }
};

// `x` is the piece of `row` from `column` on. It ends rounded, as a pass of its own would store it.
inline void rotate(float (&x)[VEC], const Config::Value* row, int column, int half,
                   const float* cos, const float* sin) {
  const bool is_second = column >= half;
  const int angle = is_second ? column - half : column;
  Vec<Config::Value, VEC> other;
  other.load_streaming(row + (is_second ? angle : angle + half));
  UNROLL
  for (int first = 0; first < VEC; first += 4) {
    Vec<float, 4> cosines, sines;
    cosines.load(cos + angle + first);
    sines.load(sin + angle + first);
    UNROLL
    for (int i = 0; i < 4; i++) {
      const float turned = other[first + i] * (is_second ? sines[i] : -sines[i]);
      x[first + i] = to_float(from_float<Config::Value>(x[first + i] * cosines[i] + turned));
    }
  }
}

// With a `value_size` of 0, V is a view of K and has nothing of its own to store.
KERNEL(THREADS)
append_kv(Strided<Config::Cache, 3> k_cache, Strided<Config::Cache, 3> v_cache,
          Strided<const Config::Value, 2> k, Strided<const Config::Value, 2> v,
          Strided<const Config::Slot, 1> slots, Strided<const float, 2> k_scale,
          Strided<const float, 2> v_scale, Strided<const Config::Value, 2> q,
          Strided<Config::Value, 2> rotated_q, Strided<const float, 1> cos,
          Strided<const float, 1> sin, AppendShape shape, i64 tokens, i64 capacity) {
  const auto [token, head, column, is_query, is_value] = Piece(shape);
  pdl_launch_dependents();
  pdl_wait();
  if (token >= tokens) {
    return;
  }

  const Config::Value* row = is_query   ? q.at(token, head)
                             : is_value ? v.at(token, head)
                                        : k.at(token, head);
  Vec<Config::Value, VEC> given;
  given.load_streaming(row + column);
  const i64 slot = slots(token);
  float x[VEC];
  UNROLL
  for (int i = 0; i < VEC; i++) {
    x[i] = given[i];
  }
  if (Config::ROTARY && !is_value && column < 2 * shape.rotary_half) {
    rotate(x, row, column, shape.rotary_half, cos.at(token), sin.at(token));
  }
  if (is_query) {
    Vec<Config::Value, VEC>::store(rotated_q.at(token, head) + column, x);
    return;
  }
  if (slot < 0 || slot >= capacity) {
    return;
  }

  if (is_value ? v_scale.data : k_scale.data) {
    const float scale = is_value ? v_scale(token, head) : k_scale(token, head);
    UNROLL
    for (int i = 0; i < VEC; i++) {
      x[i] /= scale;
    }
  }
  const i64 page = slot / shape.page_size;
  const i64 offset = slot - page * shape.page_size;
  Config::Cache* to =
      (is_value ? v_cache.at(page, offset, head) : k_cache.at(page, offset, head)) + column;
  if constexpr (is_same<Config::Cache, e4m3>) {
    store_e4m3<VEC>((e4m3*)to, x);
  } else {
    Vec<Config::Value, VEC>::store((Config::Value*)to, x);
  }
}
