// Makes each chunk's weights and triangles, which do not depend on the state.
//
// A warpgroup takes one key head of one chunk. It multiplies the queries and keys once, and then
// goes through the value heads that share them. Bound by memory bandwidth and by latency.
#include "common/numeric.cuh"

struct Config {
  using Element = PLANNED;                       // of q and k
  using Gate = PLANNED;                          // of g
  using Beta = PLANNED;                          // of beta
  static constexpr int K = PLANNED;              // the size of a key
  static constexpr bool SIDE_BY_SIDE = PLANNED;  // whether the sweep runs meanwhile, on other SMs
};

#include "delta/hopper/chunk.cuh"
#include "delta/hopper/inverse.cuh"
#include "delta/scaling.cuh"
#include "delta/tokens.cuh"

// Any lower g also leaves nothing of the state, and would only cost the sums their precision.
constexpr float MIN_GATE = -128.f;

// Beside a sweep, one block has all of an SM's warpgroups, so that the other SMs stay empty.
constexpr int TEAMS_PER_SM = 3;
constexpr int TEAMS = Config::SIDE_BY_SIDE ? TEAMS_PER_SM : 1;

// A warpgroup's.
struct Storage {
  union {
    struct {
      Tile k[KEY_TILES], q[KEY_TILES];
    } tokens;
    Inversion inversion;
  };
  alignas(16) float key_norms[CHUNK], query_norms[CHUNK];
  alignas(16) float log_decays[CHUNK], write_rates[CHUNK];
};
EXPORT_SHARED_SIZE(Storage[TEAMS]);

// The first warp has the least of the inverse to find, so it also makes the weights.
struct Gates {
  Config::Gate g[2] = {};
  Config::Beta beta[2] = {};

  static Gates load(const Tokens& x, const Chunk& chunk, int head) {
    Gates gates;
    UNROLL
    for (int i = 0; i < 2; i++) {
      if (const int t = 32 * i + lane_id(); own_band() == 0 && t < chunk.length) {
        gates.g[i] = x.g(chunk.batch, chunk.begin + t, head);
        gates.beta[i] = x.beta(chunk.batch, chunk.begin + t, head);
      }
    }
    return gates;
  }

  void make_weights(Storage& shared, const Prepared& prepared, const Chunk& chunk, int head,
                    float scale) const {
    float total = 0.f, log_decays[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
      log_decays[i] = inclusive_scan(max_keeping_nan(to_float(g[i]), MIN_GATE) * LOG2_E, total);
    }
    UNROLL
    for (int i = 0; i < 2; i++) {
      const int t = 32 * i + lane_id();
      float weights[WEIGHTS];
      weights[LOG_DECAY] = shared.log_decays[t] = log_decays[i];
      weights[BETA] = to_float(beta[i]);
      weights[KEY_NORM] = shared.key_norms[t];
      weights[QUERY_NORM] = shared.query_norms[t];
      const float rate = shared.write_rates[t] = weights[BETA] * weights[KEY_NORM];
      weights[READ] = fast_exp2(log_decays[i]) * weights[KEY_NORM];
      weights[QUERY] = fast_exp2(log_decays[i]) * weights[QUERY_NORM] * scale;
      weights[WRITE] = fast_exp2(total - log_decays[i]) * rate;
      weights[CARRY] = fast_exp2(total);
      UNROLL
      for (int w = 0; w < WEIGHTS; w++) {
        if (t < chunk.length) {
          prepared.weights.at(chunk.batch, head, w)[chunk.begin + t] = weights[w];
        }
      }
    }
  }
};

// A thread takes one query or key.
inline void find_norms(Storage& shared, const Scaling& scaling) {
  const bool is_query = thread_in_warpgroup() >= CHUNK;
  const int t = threadIdx.x % CHUNK;
  Tile* tiles = is_query ? shared.tokens.q : shared.tokens.k;
  float sum = 0.f;
  if (scaling.normalize) {
    UNROLL_BY(4)
    for (int column = 0; column < Config::K; column += PIECE) {
      const float4 piece = *(const float4*)tiles[column / TILE].at(t, column % TILE * 2);
      const float words[] = {piece.x, piece.y, piece.z, piece.w};
      UNROLL
      for (int i = 0; i < PIECE; i++) {
        const float element = unpack<Element>(__float_as_uint(words[i / 2]), i % 2);
        sum = fmaf(element, element, sum);
      }
    }
  }
  (is_query ? shared.query_norms : shared.key_norms)[t] = scaling.norm(sum);
}

// Where one value head's triangles go.
struct Triangles {
  Element* first;  // the thread's pair in the first piece of its upper row
  i64 piece_stride;
  int length;

  Triangles(const Prepared& prepared, const Chunk& chunk, int head)
      : first(prepared.triangles.at(chunk.batch, head, 0, chunk.begin + own_row(0)) +
              own_column(0)),
        piece_stride(prepared.triangles.strides[2]),
        length(chunk.length) {}

  // The upper right quarter of a square on the diagonal is all zeros, and is left out.
  void store(Triangle triangle, int band, const unsigned (&square)[4]) const {
    UNROLL
    for (int i = 0; i < 4; i++) {
      Element* piece = first + (triangle * TILE / PIECE + 2 * band + i / 2) * piece_stride;
      if (own_row(i % 2) < length && (i != 2 || band < own_band())) {
        *(unsigned*)(piece + i % 2 * 8 * PIECE) = square[i];
      }
    }
  }
};

// Applies what all the value heads share: the reader's norm, and that it reads only the past.
inline void scale_pairs(const Storage& shared, Sums& keys, Sums& queries, float scale) {
  UNROLL
  for (int i = 0; i < 32; i++) {
    const int t = own_row(half_of(i)), s = own_column(i);
    keys[i] = s < t ? keys[i] * shared.key_norms[t] : 0.f;
    queries[i] = s <= t ? queries[i] * (shared.query_norms[t] * scale) : 0.f;
  }
}

// Weighs each pair of tokens for one value head. The keys' pairs go on to be inverted.
inline void weigh_pairs(Storage& shared, const Triangles& out, const Sums& keys,
                        const Sums& queries) {
  const float log_decays[] = {shared.log_decays[own_row(0)], shared.log_decays[own_row(1)]};
  UNROLL
  for (int band = 0; band < BANDS; band++) {
    if (band <= own_band()) {
      float overlaps[8], readings[8];
      UNROLL
      for (int j = 0; j < 8; j++) {
        const int i = 8 * band + j;
        const float exponent = log_decays[half_of(i)] - at_column(shared.log_decays, i);
        const float weight = fast_exp2(fminf(exponent, 0.f)) * at_column(shared.write_rates, i);
        overlaps[j] = keys[i] * weight;
        readings[j] = queries[i] * weight;
      }
      out.store(READINGS, band, Split::of(readings).high);
      shared.inversion.set(band, overlaps);
    }
  }
}

KERNEL(TEAMS* WARPGROUP, TEAMS_PER_SM / TEAMS)
gated_delta_prepare(Prepared prepared, Tokens x, Lists lists, Scaling scaling, int key_heads,
                    int group) {
  const int team = TEAMS > 1 ? warpgroup_id() : 0;
  Storage& shared = ((Storage*)aligned_shared)[team];
  if constexpr (Config::SIDE_BY_SIDE) {
    pdl_launch_dependents();
  }
  const i64 jobs = i64(lists.chunk_count()) * key_heads;
  for (i64 job = blockIdx.x * TEAMS + team; job < jobs; job += gridDim.x * TEAMS) {
    const Chunk chunk = lists.chunks[job / key_heads];
    const int key_head = job % key_heads, end_head = (key_head + 1) * group;
    if (!chunk.live()) {
      continue;
    }
    load_keys(shared.tokens.k, x.k, chunk, key_head);
    load_keys(shared.tokens.q, x.q, chunk, key_head);
    Gates gates = Gates::load(x, chunk, key_head * group);
    cp_async_wait_all();
    fence_async_proxy();
    sync_warpgroups();

    Sums keys, queries;
    begin_products(keys, queries);
    UNROLL
    for (int i = 0; i < KEY_TILES; i++) {
      multiply<AS_IS, TRANSPOSED>(keys, shared.tokens.k[i], shared.tokens.k[i], i);
      multiply<AS_IS, TRANSPOSED>(queries, shared.tokens.q[i], shared.tokens.k[i], i);
    }
    wgmma_commit();
    find_norms(shared, scaling);
    finish_products(keys, queries);
    sync_warpgroups();
    scale_pairs(shared, keys, queries, scaling.scale);

    for (int head = key_head * group; head < end_head; head++) {
      if (own_band() == 0) {
        gates.make_weights(shared, prepared, chunk, head, scaling.scale);
      }
      if (head + 1 < end_head) {
        gates = Gates::load(x, chunk, head + 1);
      }
      sync_warpgroups();
      const Triangles out(prepared, chunk, head);
      weigh_pairs(shared, out, keys, queries);
      shared.inversion.invert_diagonal();
      sync_warpgroups();
      shared.inversion.substitute([&](int band, const Split& square) {
        out.store(INVERSE_HIGH, band, square.high);
        out.store(INVERSE_LOW, band, square.low);
      });
    }
    sync_warpgroups();
    if (Config::SIDE_BY_SIDE && thread_in_warpgroup() == WARPGROUP - 1) {
      count_up(&lists.chunks[job / key_heads].prepared_heads);
    }
  }
}
