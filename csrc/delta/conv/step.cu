// The convolution for serving: it continues from each request's last inputs, and replaces them.
// A thread takes one channel of one request. Bound by latency.
#include "common/numeric.cuh"

struct Config {
  using Element = PLANNED;               // of x and y
  using Weight = PLANNED;                // of the weight
  using Bias = PLANNED;                  // of the bias
  static constexpr int WIDTH = PLANNED;  // tokens that one output depends on
  static constexpr bool SILU = PLANNED;  // whether SiLU follows
  using State = PLANNED;                 // of the pool
  using Row = PLANNED;                   // of `rows`
  using Offset = PLANNED;                // of `offsets`
  using Count = PLANNED;                 // of `commit`
};

#include "delta/conv/filter.cuh"
#include "delta/request_spans.cuh"

// It writes the outputs of only the first `most_tokens` of a request.
KERNEL(THREADS)
conv_step(Strided<Element, 3> y, Strided<Config::State, 3> pool, Strided<const Element, 3> x,
          Filter filter, Requests requests, int most_tokens, int channels) {
  const bool bad_offsets = requests.has_bad_offsets();
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
  const int index = thread / channels, c = thread % channels;
  if (index >= span_count(requests)) {
    return;
  }
  Channel channel;
  channel.load(filter, c);
  const Span span = span_of(requests, index, bad_offsets);
  const int end = span.begin + min(span.end - span.begin, most_tokens);
  if (span.source < 0) {
    for (int t = span.begin; t < end; t++) {
      y(span.batch, t, c) = from_float<Element>(output_without_bank(span.source));
    }
    return;
  }

  Config::State kept[WIDTH - 1];
  UNROLL
  for (int i = 0; i < WIDTH - 1; i++) {
    channel.push(to_float(pool(span.source, i, c)), false);
    const int t = span.committed_end - (WIDTH - 1) + i;
    kept[i] = t < span.begin ? pool(span.source, t - span.begin + WIDTH - 1, c)
                             : from_float<Config::State>(to_float(x(span.batch, t, c)));
  }
  for (int t = span.begin; t < end; t++) {
    channel.push(to_float(x(span.batch, t, c)), false);
    y(span.batch, t, c) = from_float<Element>(channel.output());
  }
  if (span.target != NO_TARGET) {
    UNROLL
    for (int i = 0; i < WIDTH - 1; i++) {
      pool(span.target, i, c) = kept[i];
    }
  }
}
