// How the first warp of prefill.cu's producer takes work items from the queue. Each step waits for
// the answer to the one before, so the producer spreads them among its copies.
#pragma once
#include "attention/prefill/paged_block.cuh"

inline int producer_warp() { return int(threadIdx.x % 128) / 32; }

struct WorkFeed {
  static constexpr int WORDS = sizeof(TileWork) / sizeof(int);

  const Heads& heads;
  WorkQueue* queue;
  const TileWork* works;
  int tiles = queue->tiles;
  int word = blockIdx.x;  // in lane 0 the item's number, and once fetched, each lane's of its Work

  // Not by atomicAdd, which the compiler shares out over the warp, and so waits for at once.
  void claim() {
    if (threadIdx.x % 128 == 0) {
      word = atomicInc(&queue->next, 1u << 31);
    }
  }

  void fetch() {
    if (producer_warp() != 0) {
      return;
    }
    const unsigned claimed = shfl(word, 0);
    word = 0;
    if (claimed < tiles * heads.kv * heads.blocks_per_kv_head()) {
      const ItemPlace place(heads, tiles, claimed);
      word = lane_id() == WORDS ? place.kv_head : place.first_head;
      if (lane_id() < WORDS) {
        word = ((const int*)(works + place.tile))[lane_id()];
      }
    }
  }

  void publish(SharedStorage& shared, Pipes& pipes) const {
    if (producer_warp() != 0) {
      return;
    }
    pipes.work.producer_acquire();
    if (lane_id() < sizeof(Work) / sizeof(int)) {
      ((int*)&shared.work[pipes.work.stage])[lane_id()] = word;
    }
    __syncwarp();
    if (lane_id() == 0) {
      pipes.work.full().arrive();
    }
    __syncwarp();
  }
};
