// Adds up the shares (items.cuh) of the strips that were cut, in a fixed order. With `share_lses`
// they are a forward's, and each is weighted by its part of the softmax.
// A warp owns one row. Bound by latency.
#include "common/numeric.cuh"

struct Config {
  using Value = PLANNED;  // of the result
};

#include "blocksparse/attention/items.cuh"
#include "common/online_softmax.cuh"
#include "common/tensor.cuh"
#include "common/warp.cuh"

// `shares` is [slots, STRIP, size], and `share_lses` [slots, STRIP].
KERNEL(128)
merge_shares(const ItemQueue* queue, const Item* items, Strided<const float, 2> shares,
             Strided<const float, 2> share_lses, Strided<Config::Value, 3> out,
             Strided<float, 3> lse, int rows, int size) {
  const int slot = global_warp_id() / STRIP;
  const int in_strip = global_warp_id() % STRIP;
  pdl_launch_dependents();
  pdl_wait();
  if (slot >= queue->slots) {
    return;
  }
  const Item item = items[slot];
  const int row = item.strip * STRIP + in_strip;
  if (item.part || row >= rows) {
    return;
  }

  OnlineSoftmax<Exponential::NATURAL> softmax;
  if (share_lses.data) {
    for (int part = 0; part < item.parts; part++) {
      softmax.raise_maximum(share_lses(slot + part, in_strip));
      softmax.add(share_lses(slot + part, in_strip));
    }
    lse(item.z, item.head, row) = softmax.maximum + logf(softmax.sum);
  }
  for (int column = lane_id(); column < size; column += 32) {
    float sum = 0.f;
    for (int part = 0; part < item.parts; part++) {
      const float weight =
          share_lses.data ? softmax.weight(share_lses(slot + part, in_strip)) : 1.f;
      sum += weight * shares.at(slot + part, in_strip)[column];
    }
    const bool is_normalised = share_lses.data && softmax.sum != 0.f;
    out.at(item.z, item.head, row)[column] =
        from_float<Config::Value>(is_normalised ? sum / softmax.sum : sum);
  }
}
