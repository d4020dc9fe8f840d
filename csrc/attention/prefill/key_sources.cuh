// Where the producer of prefill.cu finds keys and values. A thread has one key of each tile, and
// `next()` gives its rows for one tile after another. A row of zeros is null.
#pragma once
#include "attention/prefill/tile_copies.cuh"

__device__ const NanRow<Config::K_BLOCKS * 128> NAN_ROW;

constexpr int KEY_STEP = FROM_LAST_TILE ? -Config::TILE_KEYS : Config::TILE_KEYS;

inline unsigned own_first_key(const Work& work) {
  return work.first_key_of(0) + own_row<Config::TILE_KEYS>();
}

template <class K, class V>
struct KeyAndValue {
  const K* key;
  const V* value;
};

struct PagedCache {
  const Strided<const Config::Cache, 3>& keys;
  const Strided<const Config::Cache, 3>& values;
  const Strided<const Config::Page, 2>& table;
  int page_count;
  unsigned page_size;
};

// Pages are looked up a tile ahead, so that no copy waits for the table.
struct PagedSource {
  using Rows = KeyAndValue<Config::Cache, Config::Cache>;

  const PagedCache& cache;
  const Work& work;
  unsigned key = own_first_key(work);
  Config::Page page = look_up_page();

  Config::Page look_up_page() const {
    return work.needs(key) ? cache.table(work.request, work.table_start + key / cache.page_size)
                           : 0;
  }

  Rows next() {
    const bool is_needed = work.needs(key), exists = in_range(page, cache.page_count);
    const unsigned offset = key % cache.page_size;
    const Config::Cache* keys = exists ? cache.keys.at(unsigned(page), offset, work.kv_head)
                                       : (const Config::Cache*)&NAN_ROW;
    const Config::Cache* values = cache.values.at(unsigned(page), offset, work.kv_head);
    const Rows rows = {is_needed ? keys : nullptr, is_needed && exists ? values : nullptr};
    key += KEY_STEP;
    page = look_up_page();
    return rows;
  }
};

// What widen.cu has left: `[rows, KV heads, size]`.
struct WidenedCache {
  const Strided<const Config::Query, 2>& keys;
  const Strided<const f16, 2>& values;
};

struct WidenedSource {
  using Rows = KeyAndValue<Config::Query, f16>;

  const WidenedCache& cache;
  const Work& work;
  unsigned key = own_first_key(work);

  Rows next() {
    const unsigned row = work.widened_row + (key - work.key_begin);
    const bool is_needed = work.needs(key);
    key += KEY_STEP;
    return is_needed ? Rows{cache.keys.at(row, work.kv_head), cache.values.at(row, work.kv_head)}
                     : Rows{};
  }
};
