// Widens the e4m3 keys and values of long prompts once (widening.cuh). The prefill kernel would do
// it for every query tile, and would then be bound by shared memory.
// A warp takes one key, with all its heads. Bound by GPU memory.
#include "common/numeric.cuh"

struct Config {
  using Query = PLANNED;        // of the queries, and so of the widened keys
  using Page = PLANNED;         // of the page table
  using Length = PLANNED;       // of `seq_lens`
  using PageOffset = PLANNED;   // of the offsets into a flat page table
  using QueryOffset = PLANNED;  // of `cu_seqlens_q`
};

#include "attention/heads.cuh"
#include "attention/prefill/widening.cuh"
#include "common/e4m3.cuh"

constexpr int PIECE = 8;  // elements
constexpr int BATCH = 4;  // pieces that a lane has in flight

// A key whose page does not exist becomes `missing`, in every byte.
template <class T>
void widen_heads(const Strided<T, 1>& to, const Strided<const e4m3, 1>& from, int heads, int size,
                 unsigned missing) {
  const unsigned per_head = size / PIECE, pieces = heads * per_head;
  for (unsigned first = lane_id(); first < pieces; first += 32 * BATCH) {
    unsigned bytes[BATCH][2];
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      const unsigned i = first + 32 * j;
      bytes[j][0] = bytes[j][1] = missing;
      load_past_l1<PIECE>(bytes[j], from.at(i / per_head) + i % per_head * PIECE,
                          from.data && i < pieces);
    }
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      unsigned words[4];
      UNROLL
      for (int w = 0; w < 4; w++) {
        words[w] = upcast_e4m3_pair<T>(bytes[j][w / 2] >> w % 2 * 16);
      }
      if (const unsigned i = first + 32 * j; i < pieces) {
        store_words<16>(to.at(i / per_head) + i % per_head * PIECE, words);
      }
    }
  }
}

// The last request that starts at or before this token. The padding counts as one.
inline int request_of(const Requests& batch, int token) {
  int request = 0;
  for (int step = 1 << (31 - __clz(batch.requests | 1)); step; step /= 2) {
    if (request + step <= batch.requests && batch.first_token(request + step) <= token) {
      request += step;
    }
  }
  return request;
}

KERNEL(32 * WARPS_PER_BLOCK)
widen_cache(Strided<Config::Query, 2> keys, Strided<f16, 2> values, Strided<const e4m3, 3> k_cache,
            Strided<const e4m3, 3> v_cache, Strided<const Config::Page, 2> page_table,
            Strided<const Config::Length, 1> lengths,
            Strided<const Config::PageOffset, 1> page_offsets,
            Strided<const Config::QueryOffset, 1> query_offsets, Batch sizes, Heads heads,
            Widening widening, int page_count) {
  Requests batch = {sizes, lengths, page_offsets, query_offsets};
  pdl_wait();
  pdl_launch_dependents();
  batch.check_query_offsets();
  const int rows = widening.keys_per_token * batch.tokens;
  for (int row = global_warp_id(); row < rows; row += gridDim.x * WARPS_PER_BLOCK) {
    const int b = request_of(batch, row / widening.keys_per_token);
    const Request r = batch.request(b);
    const int key = row - widening.row_of(batch, r, 0);
    if (!widening.takes(batch, r) || key >= r.length) {
      continue;
    }
    const i64 page = page_table(b, r.table_start + key / batch.page_size);
    const auto own = [&](const Strided<const e4m3, 3>& cache) -> Strided<const e4m3, 1> {
      const bool exists = in_range(page, page_count);
      return {exists ? cache.at(page, key % batch.page_size) : nullptr, {cache.strides[2]}};
    };
    widen_heads<Config::Query>({keys.at(row), {keys.strides[1]}}, own(k_cache), heads.kv,
                               heads.key_size, /*NaN*/ ~0u);
    widen_heads<f16>({values.at(row), {values.strides[1]}}, own(v_cache), heads.kv,
                     heads.value_size, 0);
  }
}
