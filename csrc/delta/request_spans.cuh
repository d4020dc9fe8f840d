// Finds a request's Span from the call's arguments.
#pragma once
#include "common/requests.cuh"
#include "delta/span.cuh"

// A ragged batch has one more than it has requests: the tokens after the last offset.
inline int span_count(const Requests& requests) {
  return requests.count + (requests.offsets.data != nullptr);
}

// Without `rows`, sequence i has state i. Under bad offsets, the last span has all the tokens.
inline Span span_of(const Requests& requests, int index, bool bad_offsets) {
  const bool has_pool = requests.rows.data != nullptr;
  if (index == requests.count) {
    const int begin = bad_offsets ? 0 : requests.offsets(index);
    return {0, begin, requests.T, begin, bad_offsets ? INVALID : PADDING, NO_TARGET};
  }
  if (bad_offsets) {
    return {0, 0, 0, 0, INVALID, has_pool ? NO_TARGET : index};
  }
  const Sequence found = requests.sequence(index);
  const int end = min(found.end, requests.T), committed_end = min(found.committed_end, end);
  const int source = has_pool ? found.bank : index;
  const bool writes = !has_pool || (source >= 0 && committed_end > found.begin);
  const int batch = requests.offsets.data ? 0 : index;
  return {batch, found.begin, end, committed_end, source, writes ? source : NO_TARGET};
}
