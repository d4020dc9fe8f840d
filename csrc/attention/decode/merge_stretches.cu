// With `batch_invariant`, folds the stretches (stretches.cuh) of the tokens whose keys were split.
// A thread owns four columns of one head of one token. Bound by the latency of L2.
#include "common/numeric.cuh"

struct Config {
  using Query = PLANNED;                            // of the queries and of the result
  using Sink = PLANNED;                             // of `sinks`
  static constexpr int MAX_STRETCH_BITS = PLANNED;  // an accumulator takes 2^this terms
  static constexpr bool INVARIANT = PLANNED;        // whether `batch_invariant` is set
};

#include "attention/splits.cuh"
#include "attention/stretches.cuh"
#include "common/tensor.cuh"

constexpr int COLUMNS = 4;
constexpr int BATCH = 16;  // stretches that a thread has in flight

// `softmaxes` holds a StretchSoftmax for each part, token and head.
KERNEL(128)
merge_stretches(Strided<const float, 3> parts, Strided<const float, 3> softmaxes,
                const Splits* token_splits, Strided<const Config::Sink, 1> sinks,
                Strided<Config::Query, 2> out, Strided<float, 2> lse, int tokens, int heads,
                int size) {
  const i64 thread = i64(blockIdx.x) * 128 + threadIdx.x;
  const unsigned row = thread / (size / COLUMNS);
  const int column = thread % (size / COLUMNS) * COLUMNS;
  const unsigned token = row / heads;
  const unsigned head = row % heads;
  pdl_launch_dependents();
  pdl_wait();
  const Splits splits = token < tokens ? token_splits[token] : Splits{0, 1};
  if (splits.count == 1) {
    return;
  }

  RowTotal total(sinks.data ? to_float(sinks(head)) : minus_infinity());
  const float value_scale =
      ((const StretchSoftmax*)softmaxes.at(splits.first, token, head))->value_scale;
  float sums[COLUMNS] = {};
  for (int first = 0; first < splits.count; first += BATCH) {
    Vec<float, COLUMNS> values[BATCH];
    Vec<float, 2> maxima_and_sums[BATCH];
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      const int part = splits.first + first + j;
      values[j].load_streaming(parts.at(part, token, head) + column, first + j < splits.count);
      maxima_and_sums[j].load_streaming(softmaxes.at(part, token, head), first + j < splits.count);
    }
    UNROLL
    for (int j = 0; j < BATCH; j++) {
      if (first + j < splits.count) {
        const Fold fold = total.add({maxima_and_sums[j][0], maxima_and_sums[j][1]});
        UNROLL
        for (int c = 0; c < COLUMNS; c++) {
          sums[c] = fold(sums[c], values[j][c]);
        }
      }
    }
  }

  const float normaliser = total.normaliser(value_scale);
  UNROLL
  for (int c = 0; c < COLUMNS; c++) {
    out.at(token, head)[column + c] = from_float<Config::Query>(sums[c] * normaliser);
  }
  if (column == 0) {
    lse(token, head) = total.log_sum_exp();
  }
}
