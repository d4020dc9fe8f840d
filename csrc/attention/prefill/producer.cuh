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

// The elements that a thread copies at once, and the blocks of 64 that eight threads so cover.
template <class T>
constexpr int SPAN = sizeof(T) == 1 ? Config::E4M3_SPAN : 8;
template <class T>
constexpr int PASS_BLOCKS = SPAN<T> / 8;

// Whether this thread's e4m3 land in the second of the two pieces that they will fill. That keeps a
// row's eight threads in different banks.
template <class T>
bool lands_high() {
  return PASS_BLOCKS<T> == 2 && lane_id() % 8 >= 4;
}

// The piece of 16 bytes where this thread's copy lands, in one step of the pass over these tiles.
template <class T, int HEIGHT>
unsigned char* own_piece(SwizzledTile<HEIGHT>* tiles, int step) {
  const int column = lane_id() % 8 * SPAN<T>;
  const int byte = column % 64 * 2 + lands_high<T>() * 16;
  return tiles[column / 64].at(int(threadIdx.x % 128) / 8, byte) + step * 16 * 128;
}

template <class T>
Fragment widened(unsigned low, unsigned high) {
  return {upcast_e4m3_pair<T>(low), upcast_e4m3_pair<T>(low >> 16), upcast_e4m3_pair<T>(high),
          upcast_e4m3_pair<T>(high >> 16)};
}

// A stage of e4m3 whose copies have started, and which is not yet widened.
struct LandingStage {
  KeyTile* tiles = nullptr;
  Mbarrier* full;
  bool is_values;

  template <class T, int BLOCKS>
  void widen() const {
    constexpr int STEPS = Config::TILE_KEYS / 16, WORDS = SPAN<e4m3> / 4;
    constexpr int BATCH = STEPS % 2 ? 1 : const_min(STEPS, 8 / WORDS);
    struct alignas(4 * WORDS) Landed {
      unsigned words[WORDS];
    };
    const bool is_high = lands_high<e4m3>();
    const int to_other_piece = (lane_id() / 8 + is_high) % 2 ? -16 : 16;  // under the swizzle
    UNROLL
    for (int block = 0; block < BLOCKS; block += PASS_BLOCKS<e4m3>) {
      UNROLL
      for (int first = 0; first < STEPS; first += BATCH) {
        Landed landed[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++) {
          landed[i] = *(const Landed*)own_piece<e4m3>(tiles + block, first + i);
        }
        UNROLL
        for (int i = 0; i < BATCH; i++) {
          unsigned char* piece = own_piece<e4m3>(tiles + block, first + i);
          const unsigned *low = landed[i].words, *high = low + WORDS - 2;
          *(Fragment*)piece = widened<T>(is_high ? high[0] : low[0], is_high ? high[1] : low[1]);
          if constexpr (WORDS == 4) {
            *(Fragment*)(piece + to_other_piece) =
                widened<T>(is_high ? low[0] : high[0], is_high ? low[1] : high[1]);
          }
        }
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
    constexpr int LAST_PASS = BLOCKS - PASS_BLOCKS<T>;
    static_assert(LAST_PASS % PASS_BLOCKS<T> == 0);
    const int column = lane_id() % 8 * SPAN<T>;
    const bool has_last_pass = Config::WHOLE_BLOCKS || LAST_PASS * 64 + column < size;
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
        for (int block = 0; block < BLOCKS; block += PASS_BLOCKS<T>) {
          cp_async<SPAN<T> * sizeof(T)>(own_piece<T>(tiles + block, first + i),
                                        rows[i] + column + block * 64,
                                        rows[i] && (block < LAST_PASS || has_last_pass));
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
    return work.needs(key) ? page_table(work.request, work.table_start + key / page_size) : 0;
  }

  // K runs a tile ahead of V, as the consumers use them, and the pages' look-up a tile ahead of K.
  void load(const Work& work, WorkFeed& feed) {
    // Unless the consumers keep Q in registers, its place is free later than the first of K's.
    constexpr bool QUERIES_FIRST = Q_REGISTER_BLOCKS == Config::K_BLOCKS;
    const int begin = work.first_tile_key();
    unsigned key = begin + own_row<Config::TILE_KEYS>();
    Config::Page page = look_up_page(work, key);
    const Config::Cache* values = nullptr;
    // The next item is claimed as late as hides the wait, so it goes to the block nearest to done.
    const bool is_short = work.key_end - begin <= 2 * Config::TILE_KEYS;
    if (is_short) {
      feed.claim();
    }
    if (QUERIES_FIRST && work.key_begin < work.key_end) {
      load_queries(work);
    }
    for (int first_key = begin; first_key < work.key_end; first_key += Config::TILE_KEYS) {
      if (!is_short && first_key + Config::TILE_KEYS >= work.key_end) {
        feed.claim();
      }
      const bool is_needed = work.needs(key);
      const bool exists = in_range(page, page_count);
      const unsigned offset = key % page_size;
      const Config::Cache* earlier_values = values;
      const Config::Cache* keys = exists ? k_cache.at(unsigned(page), offset, work.kv_head)
                                         : (const Config::Cache*)&NAN_ROW;
      values = is_needed && exists ? v_cache.at(unsigned(page), offset, work.kv_head) : nullptr;
      key += Config::TILE_KEYS;
      page = look_up_page(work, key);

      fill_stage<false>(pipes.k, is_needed ? keys : nullptr);
      if (first_key > begin) {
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
