// The gated delta rule a token at a time, in float32: for decoding, drafts and batch invariance.
//
// A warp keeps 16 columns of one state in its registers, and takes them through a request's tokens.
// A lane has squares of 4 x 4, so that it moves whole vectors in either layout of the pool, and
// both give the same bits. Decoding is bound by the bandwidth of reading and writing the states.
#include "common/numeric.cuh"

struct Config {
  using Element = PLANNED;                     // of q, k, v and y
  using Gate = PLANNED;                        // of g
  using Beta = PLANNED;                        // of beta
  using State = PLANNED;                       // of the pool
  using Row = PLANNED;                         // of `rows`
  using Offset = PLANNED;                      // of `offsets`
  using Count = PLANNED;                       // of `commit`
  static constexpr int K = PLANNED;            // the size of a key
  static constexpr bool TRANSPOSED = PLANNED;  // whether the pool's stride of 1 is along K
  static constexpr bool ALIGNED = PLANNED;     // whether four of its elements move in one access
  static constexpr bool EACH_TOKEN = PLANNED;  // whether each token's state goes to `targets`
};

#include "delta/request_spans.cuh"
#include "delta/scaling.cuh"
#include "delta/tokens.cuh"

constexpr int SIDE = 4;  // of a square
constexpr int WARP_COLUMNS = 16;
constexpr int SQUARES = ceil_div(Config::K, 32);
constexpr int KEY_BYTES = Config::K * sizeof(Config::Element);
constexpr int BLOCKS_PER_SM = KEY_BYTES <= 256 ? 3 : 2;
using Four = Vec<Config::Element, SIDE>;

inline int first_row(int square) { return 32 * square + lane_id() / 4 * SIDE; }
inline bool has_square(int square) { return Config::K % 32 == 0 || first_row(square) < Config::K; }

// Over the eight lanes that have the same columns.
inline float sum_over_rows(float x) {
  ReduceScatter<1, 4>::run(&x);
  return x;
}

// A lane's part of a query or key.
struct Key {
  Four parts[SQUARES];

  void load(const Config::Element* from) {
    UNROLL
    for (int s = 0; s < SQUARES; s++) {
      parts[s].load(from + first_row(s), has_square(s));
    }
  }

  float sum_of_squares() const {
    float sum = 0.f;
    UNROLL
    for (int i = 0; i < SQUARES * SIDE; i++) {
      sum = fmaf(parts[i / SIDE][i % SIDE], parts[i / SIDE][i % SIDE], sum);
    }
    return sum_over_rows(sum);
  }
};

struct Token {
  Key q, k;
  Four v;
  Config::Gate g;
  Config::Beta beta;
};

// A lane's squares of the state. Each product is written out, so that every build rounds alike.
struct Squares {
  float m[SQUARES][SIDE][SIDE];

  // Element i of a square's line, which is the row or column that lies together in the pool.
  float& at(int square, int line, int i) {
    return Config::TRANSPOSED ? m[square][i][line] : m[square][line][i];
  }

  static Config::State* line_in(const Strided<Config::State, 2>& state, int square, int line) {
    return Config::TRANSPOSED ? state.at(first_row(square), line)
                              : state.at(first_row(square) + line, 0);
  }

  static constexpr int STEP = Config::ALIGNED ? SIDE : 1;  // elements that move together
  static constexpr int BYTES = STEP * sizeof(Config::State);

  void load(const Strided<Config::State, 2>& state) {
    Vec<Config::State, STEP> loaded[SQUARES * SIDE][SIDE / STEP];
    UNROLL
    for (int n = 0; n < SQUARES * SIDE; n++) {
      UNROLL
      for (int i = 0; i < SIDE; i += STEP) {
        // A warp has only 64 bytes of a row, and its neighbours want the rest.
        load_with_l2_prefetch<BYTES>(loaded[n][i / STEP].words,
                                     line_in(state, n / SIDE, n % SIDE) + i, has_square(n / SIDE));
      }
    }
    UNROLL
    for (int n = 0; n < SQUARES * SIDE; n++) {
      UNROLL
      for (int i = 0; i < SIDE; i++) {
        at(n / SIDE, n % SIDE, i) = loaded[n][i / STEP][i % STEP];
      }
    }
  }

  void store(const Strided<Config::State, 2>& state) {
    UNROLL
    for (int n = 0; n < SQUARES * SIDE; n++) {
      const int square = n / SIDE, line = n % SIDE;
      const float values[SIDE] = {at(square, line, 0), at(square, line, 1), at(square, line, 2),
                                  at(square, line, 3)};
      UNROLL
      for (int i = 0; i < SIDE; i += STEP) {
        Vec<Config::State, STEP> rounded;
        rounded.set(values + i);
        if (Config::State* to = line_in(state, square, line) + i; has_square(square)) {
          if constexpr (Config::ALIGNED) {  // other layers run before it is read again
            store_with_policy<BYTES>(to, rounded.words, CachePolicy::keep_if(false));
          } else {
            store_words<BYTES>(to, rounded.words);
          }
        }
      }
    }
  }

  // One column of key @ M.
  float read(const Key& key, int column) const {
    float sum = 0.f;
    UNROLL
    for (int i = 0; i < SQUARES * SIDE; i++) {
      sum = fmaf(key.parts[i / SIDE][i % SIDE], m[i / SIDE][i % SIDE][column], sum);
    }
    return sum_over_rows(sum);
  }

  void advance(const Token& token, const Scaling& scaling, float (&y)[SIDE]) {
    const float key_norm = scaling.norm(token.k.sum_of_squares());
    const float query_scale = __fmul_rn(scaling.scale, scaling.norm(token.q.sum_of_squares()));
    const float decay = expf(to_float(token.g));
    const float rate = __fmul_rn(key_norm, to_float(token.beta));
    UNROLL
    for (int c = 0; c < SIDE; c++) {
      const float miss = fmaf(-__fmul_rn(decay, key_norm), read(token.k, c), token.v[c]);
      const float written = __fmul_rn(rate, miss);
      UNROLL
      for (int i = 0; i < SQUARES * SIDE; i++) {
        float& element = m[i / SIDE][i % SIDE][c];
        element = fmaf(token.k.parts[i / SIDE][i % SIDE], written, __fmul_rn(decay, element));
      }
      y[c] = __fmul_rn(query_scale, read(token.q, c));
    }
  }
};

// `slabs` counts a state's groups of 16 columns. Requests of over `max_length` tokens are skipped.
KERNEL(32 * WARPS_PER_BLOCK, BLOCKS_PER_SM)
gated_delta_recurrence(Strided<Config::Element, 3> y, Strided<Config::State, 4> pool, Tokens x,
                       Requests requests, Strided<const Config::Row, 2> targets, int target_count,
                       Scaling scaling, int max_length, int heads, int group, int slabs) {
  const bool bad_offsets = requests.has_bad_offsets();
  const unsigned job = global_warp_id();
  const int index = job / slabs / heads, head = job / slabs % heads;
  const int column = job % slabs * WARP_COLUMNS + lane_id() % 4 * SIDE;
  if (index >= span_count(requests)) {
    return;
  }
  const Span span = span_of(requests, index, bad_offsets);
  if (span.end == span.begin || span.end - span.begin > max_length) {
    return;
  }
  if (span.source < 0) {
    const float value = output_without_bank(span.source), values[] = {value, value, value, value};
    for (int t = span.begin + lane_id() / 4; t < span.end; t += 8) {
      Four::store(y.at(span.batch, t, head) + column, values);
    }
    return;
  }

  const auto load_token = [&](int t) {
    Token token;
    token.q.load(x.q.at(span.batch, t, head / group));
    token.k.load(x.k.at(span.batch, t, head / group));
    token.v.load(x.v.at(span.batch, t, head) + column);
    token.g = x.g(span.batch, t, head);
    token.beta = x.beta(span.batch, t, head);
    return token;
  };
  const auto state_in = [&](int row) -> Strided<Config::State, 2> {
    return {pool.at(row, head, 0, column), {pool.strides[2], pool.strides[3]}};
  };
  Token next = load_token(span.begin);
  Squares squares;
  squares.load(state_in(span.source));

  // The next token loads during this one's arithmetic, unless both would not fit in the registers.
  constexpr bool LOOKS_AHEAD = KEY_BYTES <= 256;
  const auto run = [&](int begin, int end) {
    NO_UNROLL
    for (int t = begin; t < end; t++) {
      const Token token = next;
      if (LOOKS_AHEAD && t + 1 < span.end) {
        next = load_token(t + 1);
      }
      float reading[SIDE];
      squares.advance(token, scaling, reading);
      if (lane_id() < 4) {
        Four::store(y.at(span.batch, t, head) + column, reading);
      }
      if (!LOOKS_AHEAD && t + 1 < span.end) {
        next = load_token(t + 1);
      }
    }
  };
  if constexpr (Config::EACH_TOKEN) {
    for (int i = 0; i < span.end - span.begin; i++) {
      const i64 given = i < target_count ? targets(index, i) : PADDING;
      run(span.begin + i, span.begin + i + 1);
      if (const int row = bank_of_row(given, requests.pool_rows, requests.pad_row); row >= 0) {
        squares.store(state_in(row));
      }
    }
  } else {
    run(span.begin, span.committed_end);
    if (span.target != NO_TARGET) {
      squares.store(state_in(span.target));
    }
    run(span.committed_end, span.end);
  }
}
