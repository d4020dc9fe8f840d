// The producer warpgroup of decode.cu: it copies tiles of K and V from their pages into the
// pipeline by cp.async, and runs ahead of the consumers across requests.
#pragma once
#include "attention/decode/block.cuh"

__device__ const NanRow<K_TILES * 128> NAN_ROW;

struct Producer {
  // Eight threads copy a key, so the warpgroup takes 16 keys at once.
  static constexpr int KEYS_PER_THREAD = TILE_KEYS / 16;

  // Where a thread's keys or values of one tile come from.
  struct Sources {
    const void* rows[KEYS_PER_THREAD];
    int bytes[KEYS_PER_THREAD];
  };

  SharedStorage& shared;
  PipelineState<Config::STAGES>& pipe;
  const Strided<const Config::Cache, 3>& k_cache;
  const Strided<const Config::Cache, 3>& v_cache;
  const Strided<const Config::Page, 2>& page_table;
  const Heads& heads;
  int page_count;
  int page_size;
  int kv_head;

  static int key_in_tile(int i) { return i * 16 + int(threadIdx.x % 128) / 8; }

  static bool is_needed(const Segment& segment, int key) {
    return key >= segment.key_begin && key < segment.key_end;
  }

  void look_up_pages(Config::Page (&pages)[KEYS_PER_THREAD], const Segment& segment,
                     int first_key) const {
    UNROLL
    for (int i = 0; i < KEYS_PER_THREAD; i++) {
      const unsigned key = first_key + key_in_tile(i);
      pages[i] = is_needed(segment, key)
                     ? page_table(segment.request, segment.table_start + key / page_size)
                     : 0;
    }
  }

  void find_sources(Sources& keys, Sources& values, const Config::Page (&pages)[KEYS_PER_THREAD],
                    const Segment& segment, int first_key) const {
    UNROLL
    for (int i = 0; i < KEYS_PER_THREAD; i++) {
      const unsigned key = first_key + key_in_tile(i);
      const unsigned offset = key % page_size;
      const bool exists = in_range(pages[i], page_count);
      const unsigned page = exists ? pages[i] : 0;
      keys.rows[i] = exists ? (const void*)k_cache.at(page, offset, kv_head) : &NAN_ROW;
      values.rows[i] = v_cache.at(page, offset, kv_head);
      keys.bytes[i] = is_needed(segment, key) ? heads.key_size * sizeof(Config::Cache) : 0;
      values.bytes[i] =
          is_needed(segment, key) && exists ? heads.value_size * sizeof(Config::Cache) : 0;
    }
  }

  template <int TILES>
  void fill_stage(const Sources& from) {
    pipe.producer_acquire();
    UNROLL
    for (int i = 0; i < KEYS_PER_THREAD; i++) {
      copy_row<TILES, Config::COPY_BYTES>(shared.kv[pipe.stage], key_in_tile(i), from.rows[i],
                                          from.bytes[i]);
    }
    pipe.producer_commit();
  }

  // Pages are looked up one tile ahead, so that no copy waits for the table.
  void load(const Segment& segment) {
    Config::Page pages[KEYS_PER_THREAD];
    look_up_pages(pages, segment, segment.first_tile_key());
    for (int first_key = segment.first_tile_key(); first_key < segment.key_end;
         first_key += TILE_KEYS) {
      Sources keys;
      Sources values;
      find_sources(keys, values, pages, segment, first_key);
      look_up_pages(pages, segment, first_key + TILE_KEYS);
      fill_stage<K_TILES>(keys);
      if constexpr (!Config::MLA) {
        fill_stage<V_TILES>(values);
      }
    }
  }
};
