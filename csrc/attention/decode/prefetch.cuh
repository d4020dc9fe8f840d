// A call on a few short requests is mostly a wait for GPU memory: for a length, then a page's
// number, then its keys. So the blocks start those keys into L2 while the kernel before still runs.
//
// That kernel may still be writing the lengths and the table. What is read here is only a hint: it
// is checked before it is followed, it passes by L1, and all is read again after pdl_wait().
#pragma once
#include "attention/decode/block.cuh"

// For each thread of a warpgroup. Longer requests would be gone from L2 again before their turn.
constexpr int MAX_PREFETCHED_KEYS = 2;

template <class Index>
i64 peek(const Index* from) {
  unsigned words[2] = {};
  load_past_l1<sizeof(Index)>(words, from, true);
  return Index(u64(words[1]) << 32 | words[0]);
}

inline void prefetch_row(const Config::Cache* row, int size) {
  for (int column = 0; column < size; column += 128 / sizeof(Config::Cache)) {
    prefetch_to_l2(row + column);
  }
}

// Each request gets the same number of workers, which take turns at its keys.
inline void prefetch_short_request(const Requests& batch, const BlockPlace& place,
                                   const Heads& heads,
                                   const Strided<const Config::Cache, 3>& k_cache,
                                   const Strided<const Config::Cache, 3>& v_cache,
                                   const Strided<const Config::Page, 2>& page_table,
                                   int page_count) {
  const int sharing = batch.requests ? batch.workers / batch.requests : 0;
  if (place.worker >= sharing * batch.requests || place.first_head) {
    return;
  }
  const int b = place.worker / sharing;
  const i64 length = peek(batch.lengths.at(b));
  const i64 table_start = batch.page_offsets.data ? peek(batch.page_offsets.at(b)) : 0;
  if (!in_range(length, MAX_KEYS) || !in_range(table_start, batch.table_size)) {
    return;
  }
  const int first_key = batch.first_visible_key(length - batch.max_queries);
  if (length - first_key > MAX_PREFETCHED_KEYS * 128 * sharing) {
    return;
  }
  NO_UNROLL
  for (unsigned key = first_key + place.worker % sharing * 128 + threadIdx.x; key < length;
       key += 128 * sharing) {
    const i64 entry = table_start + key / batch.page_size;
    const i64 page = entry < batch.table_size ? peek(page_table.at(b, entry)) : -1;
    const int offset = key % batch.page_size;
    if (in_range(page, page_count)) {
      prefetch_row(k_cache.at(page, offset, place.kv_head), heads.key_size);
      prefetch_row(v_cache.at(page, offset, place.kv_head), Config::MLA ? 0 : heads.value_size);
    }
  }
}
