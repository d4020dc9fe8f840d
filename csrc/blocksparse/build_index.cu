// Builds a layout's index (blocksparse/index.py) from its mask, with room for `capacity` blocks.
// Each strip is one task. A warp owns a row of blocks or a strip, and takes 32 blocks at a time.
// Bound by latency.
#include "common/numeric.cuh"

struct Config {
  static constexpr int BLOCK = PLANNED;  // the side of a layout's block
};

#include "blocksparse/layout.cuh"
#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int STRIP_BLOCKS = STRIP / Config::BLOCK;
constexpr int SDD_ENTRIES = 256 / Config::BLOCK;  // of a task, as in blocksparse/index.py
constexpr int SCAN_THREADS = 1024;
using Entry = StripEntry<Config::BLOCK>;

// The last four are the lengths of tables.
struct MaskShape {
  int H, rows, columns, capacity, sdd_tasks, row_entries, column_entries;

  int words() const { return ceil_div(columns, 32); }
  int row_strips() const { return H * ceil_div(rows, STRIP_BLOCKS); }
  int column_strips() const { return H * ceil_div(columns, STRIP_BLOCKS); }
};

// 32 blocks of a row, and how many that row stores before them.
struct alignas(8) MaskWord {
  unsigned bits;
  int before;
};

// Counts, and after `scan_counts` where each row's or strip's records start. Each has one more, for
// the end.
struct Starts {
  int* of_table[4];
  enum { BLOCKS, ROW_ENTRIES, SDD_TASKS, COLUMN_ENTRIES };

  Starts(const MaskShape& shape, int* row_starts, int* others)
      : of_table{row_starts, others, others + shape.row_strips() + 1,
                 others + 2 * (shape.row_strips() + 1)} {}
};

// A strip of the mask, or of its transpose.
struct Strip {
  bool is_transposed;
  int number;  // among those of its side
  int head, index;
  int lines, across;

  Strip(const MaskShape& shape, int job) {
    is_transposed = job >= shape.row_strips();
    number = job - (is_transposed ? shape.row_strips() : 0);
    lines = is_transposed ? shape.columns : shape.rows;
    across = is_transposed ? shape.rows : shape.columns;
    head = number / ceil_div(lines, STRIP_BLOCKS);
    index = number % ceil_div(lines, STRIP_BLOCKS);
  }

  // Calls visit(i, row, column) for the strip's blocks at one place along it.
  template <class Visit>
  void for_each_block(int along, Visit visit) const {
    UNROLL
    for (int i = 0; i < STRIP_BLOCKS; i++) {
      const int line = index * STRIP_BLOCKS + i;
      if (line < lines && along < across) {
        visit(i, is_transposed ? along : line, is_transposed ? line : along);
      }
    }
  }
};

KERNEL(128)
count_blocks(MaskShape shape, Strided<const bool, 3> mask, MaskWord* words, int* row_starts,
             int* other_starts) {
  const Starts starts(shape, row_starts, other_starts);
  const int lane = lane_id();
  const int job = int(global_warp_id()) - shape.H * shape.rows;
  pdl_launch_dependents();
  pdl_wait();
  int count = 0;
  if (job < 0) {
    const int row = global_warp_id();
    UNROLL_BY(4)
    for (int word = 0; word < shape.words(); word++) {
      const int column = word * 32 + lane;
      const unsigned bits =
          ballot(column < shape.columns && mask(row / shape.rows, row % shape.rows, column));
      words[i64(row) * shape.words() + word] = {bits, count};
      count += __popc(bits);
    }
    starts.of_table[Starts::BLOCKS][row] = count;
  } else if (job < shape.row_strips() + shape.column_strips()) {
    const Strip strip(shape, job);
    for (int first = 0; first < strip.across; first += 32) {
      bool any = false;
      strip.for_each_block(first + lane, [&](int, int r, int c) { any |= mask(strip.head, r, c); });
      count += __popc(ballot(any));
    }
    if (strip.is_transposed) {
      starts.of_table[Starts::COLUMN_ENTRIES][strip.number] = count;
    } else {
      starts.of_table[Starts::ROW_ENTRIES][strip.number] = count;
      starts.of_table[Starts::SDD_TASKS][strip.number] = ceil_div(count, SDD_ENTRIES);
    }
  }
}

// A block owns one of the four tables.
KERNEL(SCAN_THREADS)
scan_counts(MaskShape shape, int* row_starts, int* other_starts) {
  int* counts = blockIdx.x == Starts::BLOCKS
                    ? row_starts
                    : other_starts + (blockIdx.x - 1) * (shape.row_strips() + 1);
  const int length = blockIdx.x == Starts::BLOCKS           ? shape.H * shape.rows
                     : blockIdx.x == Starts::COLUMN_ENTRIES ? shape.column_strips()
                                                            : shape.row_strips();
  pdl_launch_dependents();
  pdl_wait();
  int before = 0;
  for (int first = 0; first <= length; first += SCAN_THREADS) {
    const int i = first + threadIdx.x;
    const int own = i < length ? counts[i] : 0;
    const int end = block_inclusive_scan<SCAN_THREADS>(own, before);
    if (i <= length) {
      counts[i] = end - own;
    }
    __syncthreads();
  }
}

template <class Record>
void pad_table(Record* table, int used, int length, Record padding) {
  for (i64 i = used + i64(blockIdx.x) * 128 + threadIdx.x; i < length; i += gridDim.x * 128) {
    table[i] = padding;
  }
}

// Past the capacity, the tables are all padding, and every strip's task is marked as bad.
KERNEL(128)
fill_index(MaskShape shape, const MaskWord* words, int* row_starts, int* other_starts,
           BlockPlace* places, Task* sdd_tasks, Entry* row_entries, Task* row_tasks,
           Entry* column_entries, Task* column_tasks) {
  const Starts starts(shape, row_starts, other_starts);
  pdl_launch_dependents();
  pdl_wait();
  const int blocks = row_starts[shape.H * shape.rows];
  const bool fits = blocks <= shape.capacity;
  const auto used = [&](int table, int end) { return fits ? starts.of_table[table][end] : 0; };
  Entry absent = {0};
  for (int& block : absent.blocks) {
    block = -1;
  }
  pad_table(places, fits ? blocks : 0, shape.capacity, {});
  pad_table(sdd_tasks, used(Starts::SDD_TASKS, shape.row_strips()), shape.sdd_tasks,
            {0, 0, 0, 0, -1});
  pad_table(row_entries, used(Starts::ROW_ENTRIES, shape.row_strips()), shape.row_entries, absent);
  pad_table(column_entries, used(Starts::COLUMN_ENTRIES, shape.column_strips()),
            shape.column_entries, absent);
  if (global_warp_id() >= shape.row_strips() + shape.column_strips()) {
    return;
  }

  const Strip strip(shape, global_warp_id());
  const int* range = strip.is_transposed ? starts.of_table[Starts::COLUMN_ENTRIES]
                                         : starts.of_table[Starts::ROW_ENTRIES];
  const int begin = fits ? range[strip.number] : -1;
  const int end = fits ? range[strip.number + 1] : -1;
  (strip.is_transposed ? column_tasks : row_tasks)[strip.number] = {strip.head, strip.index, begin,
                                                                    end, -1};
  for (int i = lane_id(); begin + i * SDD_ENTRIES < end && !strip.is_transposed; i += 32) {
    const int first = begin + i * SDD_ENTRIES;
    sdd_tasks[starts.of_table[Starts::SDD_TASKS][strip.number] + i] = {
        strip.head, strip.index, first, min(first + SDD_ENTRIES, end), -1};
  }

  for (int first = 0, next = begin; next < end; first += 32) {
    Entry entry = absent;
    entry.column = first + lane_id();
    bool any = false;
    strip.for_each_block(entry.column, [&](int i, int row, int column) {
      const int of_all = strip.head * shape.rows + row;
      const MaskWord word = words[i64(of_all) * shape.words() + column / 32];
      if (word.bits >> column % 32 & 1) {
        any = true;
        entry.blocks[i] =
            row_starts[of_all] + word.before + __popc(word.bits & ((1u << column % 32) - 1));
        if (!strip.is_transposed) {
          places[entry.blocks[i]] = {strip.head, row, column};
        }
      }
    });
    const unsigned present = ballot(any);
    if (any) {
      (strip.is_transposed ? column_entries : row_entries)[next + __popc(present & lanes_below())] =
          entry;
    }
    next += __popc(present);
  }
}
