// A block (block.cuh) whose keys come from a paged cache.
#pragma once
#include "attention/prefill/work.cuh"

// A work item. One without tokens tells the consumers that none is left.
struct Work : TileWork {
  int kv_head;
  int first_head;  // within the GQA group
};

struct ProducerStorage {
  alignas(16) const void* row_sources[4][Config::TILE_KEYS / 4];  // for each of its warps
};
constexpr int WORK_READING_PRODUCER_WARPS = 4;
constexpr int PRODUCER_ARRIVALS = 128;

#include "common/attention/block.cuh"
