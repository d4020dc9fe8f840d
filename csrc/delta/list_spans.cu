// Lists a call's sequences and their chunks, with no gaps, so that later kernels share them out.
// It is one block, in which a thread takes a sequence. Bound by latency.
#include "common/base.cuh"

struct Config {
  using Row = PLANNED;     // of `rows`
  using Offset = PLANNED;  // of `offsets`
  using Count = PLANNED;   // of `commit`
};

#include "delta/request_spans.cuh"

constexpr int THREADS = 1024;

// The lanes write each other's chunks together, since one sequence may have thousands.
inline void list_chunks(Chunk* chunks, const Span& own, int count, int size) {
  for (unsigned left = ballot(count > 0); left; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    Span span = {shfl(own.batch, lane), shfl(own.begin, lane), shfl(own.end, lane)};
    span.source = shfl(own.source, lane);
    const int its_first = shfl(own.first_chunk, lane), its_count = shfl(count, lane);
    for (int i = lane_id(); i < its_count; i += 32) {
      chunks[its_first + i] = chunk_of(span, i * size, size);
    }
  }
}

// `list_spans` in delta/planners/spans.py describes the last two arguments.
KERNEL(THREADS)
list_spans(Lists lists, Requests requests, int chunk, int min_length, int only_committed) {
  const bool bad_offsets = requests.has_bad_offsets();
  int sequences = 0, chunks = 0;
  for (int first = 0; first < span_count(requests); first += THREADS) {
    const int index = first + threadIdx.x;
    bool is_listed = index < span_count(requests);
    Span span = is_listed ? span_of(requests, index, bad_offsets) : Span{};
    is_listed &= span.end - span.begin >= min_length;
    const bool has_drafts = span.committed_end < span.end;
    if (only_committed) {
      is_listed &= has_drafts && span.target != NO_TARGET;
      span.end = span.committed_end;
    } else if (has_drafts) {
      span.target = NO_TARGET;
    }

    const int own_chunks = is_listed ? ceil_div(span.end - span.begin, chunk) : 0;
    const int place = block_inclusive_scan<THREADS>(is_listed, sequences) - 1;
    __syncthreads();
    const int chunks_end = block_inclusive_scan<THREADS>(own_chunks, chunks);
    __syncthreads();
    span.first_chunk = chunks_end - own_chunks;
    if (is_listed) {
      lists.sequences[place] = span;
    }
    list_chunks(lists.chunks, span, own_chunks, chunk);
  }
  if (threadIdx.x == 0) {
    lists.sequence_count() = sequences;
    lists.chunk_count() = chunks;
  }
}
