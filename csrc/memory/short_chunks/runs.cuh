// Sorts a chunk's entries into runs, in shared memory.
//
// Atomics decide the order of runs of equal length, which so varies from call to call. No result
// depends on it: each run is worked on alone, and its own steps are always in order.
#pragma once
#include "memory/short_chunks/entries.cuh"

constexpr int MAX_STEPS = C * STEPS_PER_TOKEN;
constexpr int STEPS_PER_THREAD = ceil_div(MAX_STEPS, THREADS);

// Two counts of at most 2^13 in one word, so that one atomic or one scan adds both.
struct CountPair {
  static int of(int high, int low) { return high << 16 | low; }
  static int high(int pair) { return pair >> 16; }
  static int low(int pair) { return pair & 0xffff; }
};

// The slots that have a run, as a bit for each slot of the bank. It numbers them in ascending
// order.
struct SlotSet {
  struct alignas(8) Word {
    unsigned bits;
    int slots_before;
  };
  Word* words;
  int word_count;

  void clear() {
    for (int i = threadIdx.x; i < word_count; i += THREADS) {
      words[i].bits = 0;
    }
  }

  void add(int slot) { atomicOr(&words[slot / 32].bits, 1u << slot % 32); }

  // The whole block calls this, once all slots are added. Returns how many there are.
  int count() {
    const int share = ceil_div(word_count, THREADS);
    const int first = threadIdx.x * share;
    const int end = min(first + share, word_count);
    int own = 0;
    for (int i = first; i < end; i++) {
      own += __popc(words[i].bits);
    }
    int total = 0;
    int before = block_inclusive_scan<THREADS>(own, total) - own;
    for (int i = first; i < end; i++) {
      words[i].slots_before = before;
      before += __popc(words[i].bits);
    }
    return total;
  }

  // The slot's number, or -1 if it has no run.
  int find(int slot) const {
    const Word word = words[slot / 32];
    const unsigned bit = 1u << slot % 32;
    return word.bits & bit ? word.slots_before + __popc(word.bits & (bit - 1)) : -1;
  }
};

// A warp of the sweeps walks four runs side by side, so like runs are listed together: those with a
// write before those without, and long ones first. A class is one such kind and length.
constexpr int LENGTH_CLASSES = 64;
constexpr int CLASSES = 2 * LENGTH_CLASSES;

inline int class_of(int writes_and_length) {
  const int by_length = LENGTH_CLASSES - min(CountPair::low(writes_and_length), LENGTH_CLASSES);
  return CountPair::high(writes_and_length) ? by_length : LENGTH_CLASSES + by_length;
}

struct SortStorage {
  union {
    struct {
      int runs[MAX_STEPS];  // by slot number: the counts of writes and steps, and later the Extent
      union {
        int slots[MAX_STEPS];          // by slot number
        unsigned arrivals[MAX_STEPS];  // each run's entries in any order, below their slot's number
      };
    };
    Step steps[MAX_STEPS];  // the result, with the weights still divided by their scales
  };
  unsigned short positions[C * ENTRIES];  // by entry, its index in `steps`
  int classes[CLASSES + 1];               // the counts of runs and steps, in or before each
};

// What a thread knows once the steps are sorted.
struct SortedRuns {
  int runs, steps;
  Extent of_step[STEPS_PER_THREAD];    // for the steps threadIdx.x, threadIdx.x + THREADS, ...
  Extent of_entry[OwnEntries::COUNT];  // empty where the entry's slot has no run
};

class RunSorter {
 public:
  RunSorter(SortStorage& shared, SlotSet slots, OwnEntries& own)
      : shared(shared), slots(slots), own(own) {}

  // Before the barrier that precedes `sort`.
  void clear() {
    slots.clear();
    for (int i = threadIdx.x; i < MAX_STEPS; i += THREADS) {
      shared.runs[i] = 0;
    }
    for (int i = threadIdx.x; i < CLASSES; i += THREADS) {
      shared.classes[i] = 0;
    }
  }

  // Fills `shared.steps` and `runs`, where name(slot) stands for each slot.
  template <class Name>
  SortedRuns sort(Run* runs, Name name) {
    number_slots();
    __syncthreads();
    join_runs();
    __syncthreads();
    lay_out_runs(runs, name);
    __syncthreads();
    list_arrivals();
    __syncthreads();
    rank_arrivals();
    __syncthreads();
    place_steps();
    __syncthreads();
    return sorted;
  }

 private:
  static constexpr int COUNT = OwnEntries::COUNT;
  SortStorage& shared;
  SlotSet slots;
  OwnEntries& own;
  SortedRuns sorted;
  int slot_number[COUNT];
  int arrival[COUNT];  // how many entries joined its run before it

  void number_slots() {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (own.is_step(i)) {
        slots.add(own[i].slot);
      }
    }
    __syncthreads();
    sorted.runs = slots.count();
  }

  void join_runs() {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      slot_number[i] = own[i].slot == NO_SLOT ? -1 : slots.find(own[i].slot);
      arrival[i] = -1;
      if (own.is_step(i)) {
        const int added = CountPair::of(own.is_write(i), 1);
        arrival[i] = CountPair::low(atomicAdd(&shared.runs[slot_number[i]], added));
        shared.slots[slot_number[i]] = own[i].slot;
      }
    }
  }

  // Finds each run a place in its class, and so in the chunk. Neighbouring threads take
  // neighbouring slots, so the runs of a class mostly follow the order of their rows in memory.
  template <class Name>
  void lay_out_runs(Run* runs, Name name) {
    int in_class[STEPS_PER_THREAD];
    for_own_runs([&](int i, int number) {
      const int counts = shared.runs[number];
      const int added = CountPair::of(1, CountPair::low(counts));
      in_class[i] = atomicAdd(&shared.classes[class_of(counts)], added);
    });
    __syncthreads();
    if (threadIdx.x < 32) {
      int total = 0;
      UNROLL
      for (int i = lane_id(); i < CLASSES; i += 32) {
        const int own_class = shared.classes[i];
        shared.classes[i] = inclusive_scan(own_class, total) - own_class;
      }
      shared.classes[CLASSES] = total;
    }
    __syncthreads();
    sorted.steps = CountPair::low(shared.classes[CLASSES]);
    for_own_runs([&](int i, int number) {
      const int counts = shared.runs[number];
      const int in_chunk = shared.classes[class_of(counts)] + in_class[i];
      const Extent steps = Extent::of(CountPair::low(in_chunk), CountPair::low(counts));
      runs[CountPair::high(in_chunk)] = {name(shared.slots[number]), steps};
      shared.runs[number] = steps.begin_and_length;
    });
  }

  template <class Visit>
  void for_own_runs(Visit visit) const {
    UNROLL
    for (int i = 0; i < STEPS_PER_THREAD; i++) {
      if (i * THREADS + threadIdx.x < sorted.runs) {
        visit(i, i * THREADS + threadIdx.x);
      }
    }
  }

  void list_arrivals() {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      sorted.of_entry[i] = {slot_number[i] < 0 ? 0 : shared.runs[slot_number[i]]};
      if (own.is_step(i)) {
        const int at = sorted.of_entry[i].begin() + arrival[i];
        shared.arrivals[at] = slot_number[i] << ENTRY_BITS | own.number(i);
      }
    }
  }

  // An entry's place in its run is the count of those with a lower number.
  void rank_arrivals() {
    UNROLL
    for (int i = 0; i < STEPS_PER_THREAD; i++) {
      const int at = i * THREADS + threadIdx.x;
      if (at < sorted.steps) {
        const unsigned arrived = shared.arrivals[at];
        const Extent run = sorted.of_step[i] = {shared.runs[arrived >> ENTRY_BITS]};
        int position = run.begin();
        NO_UNROLL
        for (int other = run.begin(); other < run.end(); other++) {
          position += shared.arrivals[other] < arrived;
        }
        shared.positions[arrived & ENTRY_MASK] = position;
      }
    }
  }

  void place_steps() {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (own.is_step(i)) {
        const unsigned weight_and_entry = __float_as_uint(own[i].weight) | own.number(i);
        shared.steps[shared.positions[own.number(i)]] = {weight_and_entry, own[i].decay};
      }
    }
  }
};
