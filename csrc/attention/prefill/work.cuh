// What schedule.cu passes to the prefill kernels. attention/portable.py reads the same fields.
#pragma once

// One query tile of one KV head, over some of its keys.
struct alignas(16) Work {
  int request;
  int table_start;  // of the request, in a flat page table
  int kv_head;
  int first_head;  // within the GQA group

  int token;     // the tile's first in q
  int tokens;    // how many it has. 0 tells a block that no work is left.
  int position;  // the last key that its first token sees, were the keys not split
  int bad;       // whether the request has a bad index value, and gives NaN

  int key_begin;
  int key_end;
  int splits;  // into how many parts the tile's keys are cut
  int split;   // which of them this is

  int first_part;  // if `splits` > 1: token i leaves its result in row first_part + i * splits +
                   // split
  float score_scale;
  float value_scale;
};

// Blocks take items in order, the first of them by their own number.
struct WorkQueue {
  int count;
  int next;
};
