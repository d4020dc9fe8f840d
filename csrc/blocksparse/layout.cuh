// A layout as the products read it. blocksparse/index.py builds these records.
//
// A strip is 128 rows of the sparse matrix: one or several rows of blocks. Its entries are the
// block columns in which any of them stores a block. A task is a run of one strip's entries. A long
// strip is split into several tasks (split-K), whose partial results go to numbered slots.
#pragma once

constexpr int STRIP = 128;

// Where a stored block lies.
struct BlockPlace {
  int head, row, column;
};

// A block column of a strip, and the stored block of each of its block rows, or -1.
template <int SIDE>
struct StripEntry {
  int column;
  int blocks[STRIP / SIDE];
};

// A `slot` of -1 is a whole strip, which goes straight to the output.
struct Task {
  int head, strip, begin, end, slot;
};

// `rows` and `columns` are the sparse matrix's, in elements. `dense` is the product's free size,
// which takes `dense_tiles` tiles. The rest count the layout's records.
struct Problem {
  int Z, H, rows, columns, dense, dense_tiles, blocks, tasks, entries, slots;
};
