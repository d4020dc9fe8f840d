// What the producer warps of forward.cu and backward.cu share: they walk an item's entries in half
// strips of 64 lines, which they load by TMA.
#pragma once
#include "blocksparse/attention/items.cuh"
#include "common/attention/halves.cuh"

constexpr int HALVES_PER_BLOCK = Config::BLOCK / HALF;

using Entry = StripEntry<Config::BLOCK>;

// `own` and `streamed` count each side's lines.
struct Lengths {
  int own, streamed, size, causal;
};

// The halves of a range of entries, 32 at a time, in a warp's registers.
template <bool KEYS_ARE_OWN>
struct Halves {
  const Entry* entries;  // from the range's first
  const Pass& sizes;
  const Lengths& lengths;
  int first_own_line;
  int count;

  Halves(const Entry* all, EntryRange range, const Pass& sizes, const Lengths& lengths, int strip)
      : entries(all + range.begin),
        sizes(sizes),
        lengths(lengths),
        first_own_line(strip * STRIP),
        count((range.end - range.begin) * HALVES_PER_BLOCK) {}

  Half at(int i) const {
    if (i >= count) {
      return {};
    }
    const Entry entry = entries[i / HALVES_PER_BLOCK];
    if (!in_range(entry.column, sizes.streamed_blocks)) {
      return {0, Half::BAD};
    }
    Half half = {entry.column * Config::BLOCK + i % HALVES_PER_BLOCK * HALF, 0};
    UNROLL
    for (int own = 0; own < 2; own++) {
      const int own_line = first_own_line + own * HALF;
      const bool is_hidden = KEYS_ARE_OWN ? own_line > half.line : half.line > own_line;
      const bool exists = own_line < lengths.own && half.line < lengths.streamed;
      half.seen_by |=
          (entry.blocks[own / HALVES_PER_BLOCK] >= 0 && exists && !(lengths.causal && is_hidden))
          << own;
    }
    return half;
  }

  // How many are seen, and whether any is bad.
  int count_seen(bool& is_bad) const {
    int seen = 0;
    for (int first = 0; first < count; first += 32) {
      const Half half = at(first + lane_id());
      seen += __popc(ballot(half.seen_by % Half::BAD));
      is_bad |= ballot(half.seen_by == Half::BAD) != 0;
    }
    return seen;
  }

  // Calls visit(half) in the whole warp for those that are seen, from the last. Strips of keys then
  // start together, whatever a causal mask hides from them, and share their queries in L2.
  template <class Visit>
  void for_each_seen(Visit visit) const {
    for (int first = (count - 1) & ~31; first >= 0; first -= 32) {
      const Half own = at(first + lane_id());
      NO_UNROLL
      for (unsigned left = ballot(own.seen_by % Half::BAD); left;) {
        const int lane = 31 - __clz(left);
        left ^= 1u << lane;
        visit(Half{shfl(own.line, lane), shfl(own.seen_by, lane)});
      }
    }
  }
};

// An item as its consumers get it. A `head` of -1 tells them that none is left.
struct Work {
  int z, head, strip, slot;
  int halves;
  int bad;
};

// Calls visit(item) in the whole warp for each that this block takes.
template <class Visit>
void for_each_item(ItemQueue* queue, const Item* items, Visit visit) {
  const int count = queue->items;
  for (int next = blockIdx.x; next < count; next = shfl(next, 0)) {
    visit(Item(items[next]));
    if (lane_id() == 0) {
      next = atomicInc(&queue->next, 1u << 31);
    }
  }
}
