// The producer warpgroup of prefill.cu. It takes work items from the queue, and copies their
// queries and their tiles of K and V into the pipelines by cp.async, which suits pages of any size,
// and fills with zeros the places that may hold anything.
//
// Each thread finds where one row lies, and then eight threads copy it. An e4m3 lands in the place
// that it will fill as 16 bits, and the thread that copied it widens it there.
#pragma once
#include "attention/prefill/work_feed.cuh"
#include "common/tensor.cuh"

__device__ const NanRow<Config::K_BLOCKS * 128> NAN_ROW;

// Eight threads copy a row, so the warpgroup takes 16 rows in each step, and each warp four. This
// is which of its warp's rows of a tile a thread finds the source of. The last lanes may repeat
// one.
template <int HEIGHT>
int own_source() {
  return min(lane_id(), HEIGHT / 4 - 1);
}

template <int HEIGHT>
int own_row() {
  constexpr int STEPS = HEIGHT / 16;
  return own_source<HEIGHT>() % STEPS * 16 + producer_warp() * 4 + own_source<HEIGHT>() / STEPS;
}

// The 16 bytes that this thread fills in one step.
template <int HEIGHT>
void* own_piece(SwizzledTile<HEIGHT>& tile, int step) {
  return tile.at(int(threadIdx.x % 128) / 8, lane_id() % 8 * 16) + step * 16 * 128;
}

// A stage of e4m3 whose copies have started, and which is not yet widened.
struct LandingStage {
  KeyTile* tiles = nullptr;
  Mbarrier* full;
  bool is_values;

  template <class T, int BLOCKS>
  void widen() const {
    UNROLL
    for (int block = 0; block < BLOCKS; block++) {
      u64 eights[Config::TILE_KEYS / 16];
      UNROLL
      for (int step = 0; step < Config::TILE_KEYS / 16; step++) {
        eights[step] = *(const u64*)own_piece(tiles[block], step);
      }
      UNROLL
      for (int step = 0; step < Config::TILE_KEYS / 16; step++) {
        Fragment wide;
        UNROLL
        for (int j = 0; j < 4; j++) {
          wide.words[j] = upcast_e4m3_pair<T>(eights[step] >> j * 16);
        }
        *(Fragment*)own_piece(tiles[block], step) = wide;
      }
    }
  }

  // LATER groups of copies may still be in flight.
  template <int LATER>
  void finish() {
    if (!tiles) {
      return;
    }
    cp_async_wait<LATER>();
    if (!Config::MLA && is_values) {
      widen<Value, Config::V_BLOCKS>();
    } else {
      widen<Config::Query, Config::K_BLOCKS>();
    }
    fence_async_proxy();
    full->arrive();
    tiles = nullptr;
  }
};

struct Producer {
  SharedStorage& shared;
  Pipes& pipes;
  const Strided<const Config::Query, 2>& q;
  const Strided<const Config::Cache, 3>& k_cache;
  const Strided<const Config::Cache, 3>& v_cache;
  const Strided<const Config::Page, 2>& page_table;
  const Heads& heads;
  int page_count;
  int page_size;
  LandingStage landing;

  // `own` is where this thread's row lies, or null for a row of zeros.
  template <int BLOCKS, class T, int HEIGHT>
  void copy_rows(SwizzledTile<HEIGHT>* tiles, const T* own, int size) {
    constexpr int STEPS = HEIGHT / 16;
    constexpr int BATCH = STEPS % 4 ? STEPS : 4;
    const void** sources = shared.producer.row_sources[producer_warp()];
    __syncwarp();
    sources[own_source<HEIGHT>()] = own;
    __syncwarp();
    const int column = lane_id() % 8 * 8;
    const bool has_last_block = Config::WHOLE_BLOCKS || (BLOCKS - 1) * 64 + column < size;
    UNROLL
    for (int first = 0; first < STEPS; first += BATCH) {
      const T* rows[BATCH];
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        rows[i] = (const T*)sources[lane_id() / 8 * STEPS + first + i];
      }
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        UNROLL
        for (int block = 0; block < BLOCKS; block++) {
          cp_async<8 * sizeof(T)>(own_piece(tiles[block], first + i), rows[i] + column + block * 64,
                                  rows[i] && (block + 1 < BLOCKS || has_last_block));
        }
      }
    }
  }

  template <bool IS_VALUES, class Pipe>
  void fill_stage(Pipe& pipe, const Config::Cache* own) {
    KeyTile* tiles = IS_VALUES ? shared.values(pipe.stage) : shared.k[pipe.stage];
    const int size = IS_VALUES ? heads.value_size : heads.key_size;
    pipe.producer_acquire();
    copy_rows<IS_VALUES ? Config::V_BLOCKS : Config::K_BLOCKS>(tiles, own, size);
    if constexpr (FP8_CACHE) {
      cp_async_commit();
      landing.finish<1>();
      landing = {tiles, &pipe.full(), IS_VALUES};
      pipe.advance();
    } else {
      pipe.producer_commit();
    }
  }

  void fill_values(const Config::Cache* own) {
    if constexpr (!Config::MLA) {
      fill_stage<true>(pipes.v, own);
    }
  }

  void load_queries(const Work& work) {
    pipes.q.producer_acquire();
    UNROLL
    for (int group = 0; group < ROW_GROUPS; group++) {
      const QueryRow r(heads, work.kv_head, work.first_head, work.token, work.tokens,
                       group * 64 + own_row<64>());
      copy_rows<Config::K_BLOCKS>(shared.q[group], r.live ? q.at(r.token, r.head) : nullptr,
                                  heads.key_size);
    }
    pipes.q.producer_commit();
  }

  Config::Page look_up_page(const Work& work, unsigned key) const {
    return key < work.key_end ? page_table(work.request, work.table_start + key / page_size) : 0;
  }

  // K runs a tile ahead of V, as the consumers use them, and the pages' look-up a tile ahead of K.
  void load(const Work& work, WorkFeed& feed) {
    // Unless the consumers keep Q in registers, its place is free later than the first of K's.
    constexpr bool QUERIES_FIRST = Q_REGISTER_BLOCKS == Config::K_BLOCKS;
    unsigned key = work.key_begin + own_row<Config::TILE_KEYS>();
    Config::Page page = look_up_page(work, key);
    const Config::Cache* values = nullptr;
    // The next item is claimed as late as hides the wait, so it goes to the block nearest to done.
    const bool is_short = work.key_end - work.key_begin <= 2 * Config::TILE_KEYS;
    if (is_short) {
      feed.claim();
    }
    if (QUERIES_FIRST && work.key_begin < work.key_end) {
      load_queries(work);
    }
    for (int first_key = work.key_begin; first_key < work.key_end; first_key += Config::TILE_KEYS) {
      if (!is_short && first_key + Config::TILE_KEYS >= work.key_end) {
        feed.claim();
      }
      const bool is_needed = key < work.key_end;
      const bool exists = in_range(page, page_count);
      const unsigned offset = key % page_size;
      const Config::Cache* earlier_values = values;
      const Config::Cache* keys = exists ? k_cache.at(unsigned(page), offset, work.kv_head)
                                         : (const Config::Cache*)&NAN_ROW;
      values = is_needed && exists ? v_cache.at(unsigned(page), offset, work.kv_head) : nullptr;
      key += Config::TILE_KEYS;
      page = look_up_page(work, key);

      fill_stage<false>(pipes.k, is_needed ? keys : nullptr);
      if (first_key > work.key_begin) {
        fill_values(earlier_values);
      } else if (!QUERIES_FIRST) {
        load_queries(work);
      }
    }
    feed.fetch();
    if (work.key_begin < work.key_end) {
      fill_values(values);
    }
    if constexpr (FP8_CACHE) {
      landing.finish<0>();
    }
  }

  void run(WorkFeed feed) {
    feed.fetch();
    while (true) {
      feed.publish(shared, pipes);
      pipes.work.consumer_wait();
      const Work& work = shared.work[pipes.work.stage];
      if (!work.tokens) {
        break;
      }
      load(work, feed);
      pipes.work.consumer_release();
    }
    cp_async_wait_all();
  }
};
