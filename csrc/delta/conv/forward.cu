// The depthwise causal convolution. A thread slides a window along its run of tokens, after reading
// the few before it. Bound by memory bandwidth.
#include "common/numeric.cuh"

struct Config {
  using Element = PLANNED;                // of x and y
  using Weight = PLANNED;                 // of the weight
  using Bias = PLANNED;                   // of the bias
  static constexpr int WIDTH = PLANNED;   // tokens that one output depends on
  static constexpr bool SILU = PLANNED;   // whether SiLU follows
  static constexpr int VECTOR = PLANNED;  // channels of a thread
};

#include "delta/conv/runs.cuh"

KERNEL(THREADS)
conv_forward(Strided<Element, 2> y, Strided<const Element, 2> x, Filter filter, Runs runs) {
  if (runs.thread() >= runs.threads) {
    return;
  }
  const Run run = runs.own();
  Channel channels[VECTOR];
  UNROLL
  for (int c = 0; c < VECTOR; c++) {
    channels[c].load(filter, run.channel + c);
  }

  for (int first = run.begin - (WIDTH - 1); first < run.end; first += LOADS) {
    Channels inputs[LOADS];
    int positions[LOADS];
    UNROLL
    for (int i = 0; i < LOADS; i++) {
      inputs[i].load_streaming(x.at(run.batch, first + i) + run.channel,
                               in_range(first + i, run.end));
      positions[i] = runs.position(run.batch, first + i);
    }
    UNROLL
    for (int i = 0; i < LOADS; i++) {
      float outputs[VECTOR];
      UNROLL
      for (int c = 0; c < VECTOR; c++) {
        channels[c].push(inputs[i][c], positions[i] == 0);
        const float output = channels[c].output();
        outputs[c] = positions[i] < 0 ? output_without_bank(positions[i]) : output;
      }
      if (const int t = first + i; t >= run.begin && t < run.end) {
        Channels::store(y.at(run.batch, t) + run.channel, outputs);
      }
    }
  }
}
