// The convolution's gradients. A thread slides a window along its run of tokens, and reads a few
// more on both sides: those before for the sums, and those after for the inputs' gradients.
// It writes its run's share of the parameters' gradients. Bound by memory bandwidth.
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

struct ChannelGradients {
  float inputs[WIDTH] = {};  // of the window. The oldest is complete after each token.
  float weights[WIDTH] = {};
  float bias = 0.f;

  // `is_own` says that the token belongs to this thread's run.
  void add(const Channel& channel, float d_sum, int position, bool is_own) {
    const float own = is_own ? d_sum : 0.f;
    bias += own;
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
      weights[i] = fmaf(own, channel.window[i], weights[i]);
      inputs[i] = i + 1 < WIDTH ? inputs[i + 1] : 0.f;
      if (WIDTH - 1 - i <= max(position, 0)) {
        inputs[i] = fmaf(d_sum, channel.weights[i], inputs[i]);
      }
    }
  }
};

// `shares` is indexed by run and by tap. The bias's comes after the taps.
KERNEL(THREADS, 3)
conv_backward(Strided<Element, 2> dx, Strided<float, 2> shares, Strided<const Element, 2> dy,
              Strided<const Element, 2> x, Filter filter, Runs runs) {
  if (runs.thread() >= runs.threads) {
    return;
  }
  const Run run = runs.own();
  Channel channels[VECTOR];
  ChannelGradients gradients[VECTOR];
  UNROLL
  for (int c = 0; c < VECTOR; c++) {
    channels[c].load(filter, run.channel + c);
  }

  for (int first = run.begin - (WIDTH - 1); first < run.end + WIDTH - 1; first += LOADS) {
    Channels inputs[LOADS], d_outputs[LOADS];
    int positions[LOADS];
    UNROLL
    for (int i = 0; i < LOADS; i++) {
      const int t = first + i;
      inputs[i].load_streaming(x.at(run.batch, t) + run.channel, in_range(t, runs.T));
      d_outputs[i].load_streaming(dy.at(run.batch, t) + run.channel, t >= run.begin && t < runs.T);
      positions[i] = runs.position(run.batch, t);
    }
    UNROLL
    for (int i = 0; i < LOADS; i++) {
      const int t = first + i, position = positions[i];
      float complete[VECTOR];
      UNROLL
      for (int c = 0; c < VECTOR; c++) {
        channels[c].push(position < 0 ? 0.f : inputs[i][c], position <= 0);
        const float d_sum = d_outputs[i][c] * channels[c].slope();
        gradients[c].add(channels[c], position < 0 ? output_without_bank(position) : d_sum,
                         position, t >= run.begin && t < run.end);
        complete[c] = gradients[c].inputs[0];
      }
      if (const int oldest = t - (WIDTH - 1); oldest >= run.begin && oldest < run.end) {
        Channels::store(dx.at(run.batch, oldest) + run.channel, complete);
      }
    }
  }

  UNROLL
  for (int i = 0; i <= WIDTH; i++) {
    float share[VECTOR];
    UNROLL
    for (int c = 0; c < VECTOR; c++) {
      share[c] = i < WIDTH ? gradients[c].weights[i % WIDTH] : gradients[c].bias;
    }
    Vec<float, VECTOR>::store(shares.at(run.index, i) + run.channel, share);
  }
}
