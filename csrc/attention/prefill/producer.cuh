// The producer warpgroup of prefill.cu. It takes work items from the queue, and copies their
// queries and their tiles of K and V into the pipelines.
#pragma once
#include "attention/prefill/key_sources.cuh"

struct Producer {
  SharedStorage& shared;
  Pipes& pipes;
  const Strided<const Config::Query, 2>& q;
  const PagedCache& cache;
  const WidenedCache& widened;
  const Heads& heads;
  LandingStage landing;

  template <bool IS_VALUES, class Pipe, class T>
  void fill_stage(Pipe& pipe, const T* own) {
    constexpr int BLOCKS = IS_VALUES ? Config::V_BLOCKS : Config::K_BLOCKS;
    KeyTile* tiles = IS_VALUES ? shared.values(pipe.stage) : shared.k[pipe.stage];
    pipe.producer_acquire();
    copy_rows<BLOCKS>(shared.producer, tiles, own, IS_VALUES ? heads.value_size : heads.key_size);
    if constexpr (is_same<T, e4m3>) {
      cp_async_commit();
      landing.finish<1>();
      landing = {tiles, &pipe.full(), IS_VALUES};
      pipe.advance();
    } else {
      pipe.producer_commit();
    }
  }

  template <class T>
  void fill_values(const T* own) {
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
      const Config::Query* own = r.live ? q.at(r.token, r.head) : nullptr;
      copy_rows<Config::K_BLOCKS>(shared.producer, shared.q[group], own, heads.key_size);
    }
    pipes.q.producer_commit();
  }

  // K runs a tile ahead of V, as the consumers use them.
  template <class Source>
  void load(const Work& work, WorkFeed& feed, Source source) {
    // Unless the consumers keep Q in registers, its place is free later than the first of K's.
    constexpr bool QUERIES_FIRST = Q_REGISTER_BLOCKS == Config::K_BLOCKS;
    const int tiles = work.key_tiles();
    // The next item is claimed as late as hides the wait, so it goes to the block nearest to done.
    const bool is_short = tiles <= 2;
    if (is_short) {
      feed.claim();
    }
    if (QUERIES_FIRST && tiles) {
      load_queries(work);
    }
    typename Source::Rows rows = {};
    NO_UNROLL
    for (int left = tiles; left; left--) {
      if (!is_short && left == 1) {
        feed.claim();
      }
      const auto* earlier_value = rows.value;
      rows = source.next();
      fill_stage<false>(pipes.k, rows.key);
      if (left < tiles) {
        fill_values(earlier_value);
      } else if (!QUERIES_FIRST) {
        load_queries(work);
      }
    }
    feed.fetch();
    if (tiles) {
      fill_values(rows.value);
    }
    if constexpr (FP8_CACHE && is_same<Source, PagedSource>) {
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
      if (FP8_CACHE && !Config::MLA && work.widened_row >= 0) {
        load(work, feed, WidenedSource{widened, work});
      } else {
        load(work, feed, PagedSource{cache, work});
      }
      pipes.work.consumer_release();
    }
    cp_async_wait_all();
  }
};
