// What schedule.cu passes to the attention kernels. blocksparse/portable.py reads the same fields.
//
// A pass owns one side of the layout, strip by strip (layout.cuh), and streams the other side past
// it. The forward and the gradient of Q own the queries. The gradients of K and V own the keys, and
// stream the queries of every head in their GQA group.
#pragma once
#include "blocksparse/layout.cuh"
#include "common/warp.cuh"

// `heads` are the owned side's, and each streams `streamed_heads` of the other. `strips`, `entries`
// and `streamed_blocks` are those of one of the layout's two sides.
struct Pass {
  int Z, heads, streamed_heads, layout_heads, strips, entries, streamed_blocks;

  int layout_head(int head, int streamed) const {
    return layout_heads == 1 ? 0 : head * streamed_heads + streamed;
  }
};

// Of one strip's entries. `begin` is negative if the index is damaged.
struct alignas(8) EntryRange {
  int begin, end;
};

// One strip of one head, or one of `parts` equal shares of each of its ranges.
struct alignas(16) Item {
  int z, head, strip;
  int slot;  // where its result goes if it is a share, and otherwise -1
  int part, parts;
  int unused[2];

  EntryRange range(const Pass& sizes, const EntryRange* ranges, int streamed) const {
    const EntryRange whole = ranges[sizes.layout_head(head, streamed) * sizes.strips + strip];
    const int share = ceil_div(whole.end - whole.begin, parts);
    return {min(whole.begin + part * share, whole.end),
            min(whole.begin + (part + 1) * share, whole.end)};
  }
};

// Blocks take items in order, the first of them by their own number.
struct ItemQueue {
  int items;
  unsigned next;
  int slots;  // that are in use
};
