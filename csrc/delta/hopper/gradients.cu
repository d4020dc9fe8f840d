// Each chunk's gradients of q, k, g and beta, from the trails of the two sweeps.
//
// A block takes one key head of one chunk, and a part of K: 128 columns, 64 for each of its two
// consumer warpgroups. It goes through the value heads that share the key head, while the producer
// streams in their slabs of V. Of the pairs of tokens, the first consumer takes the queries' and
// the second the keys'. Bound by memory bandwidth.
#include "common/numeric.cuh"

struct Config {
  using Element = PLANNED;           // of the tokens
  using Share = PLANNED;             // of the gradients of q and k
  using Gate = PLANNED;              // of the gradient of g
  using Beta = PLANNED;              // of the gradient of beta
  static constexpr int K = PLANNED;  // the size of a key
  static constexpr int V = PLANNED;  // the size of a value
};

#include "delta/hopper/chunk.cuh"
#include "delta/scaling.cuh"

constexpr int CONSUMERS = 2;
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int WARPS = CONSUMERS * BANDS;
constexpr int PARTS = ceil_div(KEY_TILES, CONSUMERS);
constexpr int SLABS = ceil_div(Config::V, TILE);
constexpr int STAGES = 3;

// As `Shares` in delta/planners/stages.py.
struct Shares {
  Strided<Config::Share, 3> q;
  Strided<Config::Share, 3> k;
  Strided<Config::Gate, 4> g;
  Strided<Config::Beta, 4> beta;
};

// One slab of V.
struct Stage {
  Tile dy, dv, misses;
  PiecedTile first_state[CONSUMERS], d_last_state[CONSUMERS];
};

// The terms of the gradients of g and beta, by consumer or warp, and by token.
struct Terms {
  float reads[CONSUMERS][CHUNK];   // all that the token reads, from before itself
  float writes[CONSUMERS][CHUNK];  // what it leaves in the last state, over its beta
  float read_later[WARPS][CHUNK];  // what later tokens read of it, over its beta
  float read_by_itself[CHUNK];     // the same for its own query
  float carried[WARPS];            // what the first state leaves in the last
};

struct Storage {
  Stage stages[STAGES];
  Tile q[CONSUMERS], k[CONSUMERS];
  Tile pairs[CONSUMERS];  // the gradients of q k^T and of k k^T
  float weights[WEIGHTS][CHUNK];
  Terms terms;
  float along[2][CONSUMERS][CHUNK];  // the products of q and k with their gradients
  Pipeline<STAGES> slab_pipeline;
  Pipeline<1> key_pipeline;
};
EXPORT_SHARED_SIZE(Storage);

struct Job {
  Chunk chunk;
  int key_head;
  int part;

  int column(int consumer) const { return (part * CONSUMERS + consumer) * TILE; }
};

template <class Work>
void for_each_job(const Lists& lists, int key_heads, Work work) {
  const unsigned jobs = unsigned(lists.chunk_count()) * key_heads * PARTS;
  for (unsigned job = blockIdx.x; job < jobs; job += gridDim.x) {
    const unsigned head = job / PARTS;
    work(Job{lists.chunks[head / key_heads], int(head % key_heads), int(job % PARTS)});
  }
}

// Starts to copy a slab of the state just before token t. At a sequence's end, that `is_outer`.
inline void load_state(PiecedTile (&tiles)[CONSUMERS], const Trail& trail, const Job& job, int head,
                       int v, int t, bool is_outer) {
  const Chunk& chunk = job.chunk;
  const bool is_given = is_outer && trail.outer.data;
  const Element* first = is_given ? trail.outer.at(chunk.source, head)
                                  : trail.between.at(chunk.batch, t / CHUNK, head);
  const int rows = chunk.live() && (is_given || !is_outer) ? Config::V - v : 0;
  UNROLL
  for (int i = 0; i < CONSUMERS; i++) {
    const int column = job.column(i);
    tiles[i].load(
        first + column * Config::V + v * PIECE, Config::V * PIECE,
        [&](int row, int piece) { return row < rows && column + piece * PIECE < Config::K; });
  }
}

inline float sum_over_row(float x) {
  x += shfl_xor(x, 1);
  return x + shfl_xor(x, 2);
}

// Calls `visit(i, query, key)` for the elements that stand where each sum number i does.
template <class Visit>
void for_each_element(Tile& q, Tile& k, Visit visit) {
  UNROLL
  for (int band = 0; band < BANDS; band++) {
    unsigned queries[4], keys[4];
    ldmatrix<4, false>(queries, in_square(q, own_band(), band));
    ldmatrix<4, false>(keys, in_square(k, own_band(), band));
    UNROLL
    for (int j = 0; j < 8; j++) {
      visit(8 * band + j, unpack<Element>(queries[j / 2], j % 2),
            unpack<Element>(keys[j / 2], j % 2));
    }
  }
}

// A thread's part of the sum of two tiles' elementwise product.
inline float inner_product(const PiecedTile& a, const PiecedTile& b) {
  float sum = 0.f;
  NO_UNROLL
  for (int i = thread_in_warpgroup(); i < sizeof(a) / sizeof(float2); i += WARPGROUP) {
    const float2 left = ((const float2*)&a)[i], right = ((const float2*)&b)[i];
    UNROLL
    for (int j = 0; j < 4; j++) {
      sum = fmaf(unpack<Element>(__float_as_uint(j < 2 ? left.x : left.y), j % 2),
                 unpack<Element>(__float_as_uint(j < 2 ? right.x : right.y), j % 2), sum);
    }
  }
  return sum;
}

// The sums over V for one value head.
struct Products {
  Sums queried;  // dy with the first state
  Sums keyed;    // dv with the first state
  Sums written;  // the misses with the last state's gradient
  Sums pairs;    // dy or dv with the misses
  float carried;
};

struct Consumer {
  Storage& shared;
  const int role;
  PipelineState<STAGES> slabs;
  Sums dq, dk;  // with the norms as constants

  float weight(Weight which, int half) const { return shared.weights[which][own_row(half)]; }

  void sum_over_slabs(Products& sums) {
    sums.carried = 0.f;
    UNROLL
    for (int slab = 0; slab < SLABS; slab++) {
      Stage& stage = shared.stages[slabs.stage];
      slabs.consumer_wait();
      fence_async_proxy();
      wgmma_fence();
      multiply(sums.queried, stage.dy, stage.first_state[role], slab);
      multiply(sums.keyed, stage.dv, stage.first_state[role], slab);
      multiply(sums.written, stage.misses, stage.d_last_state[role], slab);
      multiply<AS_IS, TRANSPOSED>(sums.pairs, role ? stage.dv : stage.dy, stage.misses, slab);
      wgmma_commit();
      sums.carried += inner_product(stage.first_state[role], stage.d_last_state[role]);
      finish_products(sums.queried, sums.keyed, sums.written, sums.pairs);
      slabs.consumer_release();
    }
  }

  // What goes through the chunk's first and last states. It starts each row's `reads`.
  void add_state_terms(const Products& sums, const Chunk& chunk, float (&reads)[2]) {
    const float query[] = {weight(QUERY, 0), weight(QUERY, 1)};
    const float read[] = {weight(READ, 0), weight(READ, 1)};
    const float write[] = {weight(WRITE, 0), weight(WRITE, 1)};
    float writes[2] = {};
    for_each_element(shared.q[role], shared.k[role], [&](int i, float q, float k) {
      const int half = half_of(i);
      const float by_query = query[half] * sums.queried[i], by_key = read[half] * sums.keyed[i];
      reads[half] += q * by_query - k * by_key;
      writes[half] += k * sums.written[i];
      dq[i] += by_query;
      dk[i] += write[half] * sums.written[i] - by_key;
    });
    const float whole = shared.weights[LOG_DECAY][max(chunk.live() - 1, 0)];
    UNROLL
    for (int half = 0; half < 2; half++) {
      const float lasting = fast_exp2(whole - weight(LOG_DECAY, half)) * weight(KEY_NORM, half);
      shared.terms.writes[role][own_row(half)] = sum_over_row(writes[half]) * lasting;
    }
    shared.terms.carried[threadIdx.x / 32] = warp_sum(sums.carried) * shared.weights[CARRY][0];
  }

  // What goes from a token s to a later one t within the chunk.
  void add_pair_terms(Sums& pairs, float scale, float (&reads)[2]) {
    Sums overlaps;
    wgmma_fence();
    UNROLL
    for (int i = 0; i < CONSUMERS; i++) {
      multiply<AS_IS, TRANSPOSED>(overlaps, role ? shared.k[i] : shared.q[i], shared.k[i], i);
    }
    wgmma_commit();
    float reader[2], log_decay[2];
    UNROLL
    for (int half = 0; half < 2; half++) {
      reader[half] = role ? -weight(KEY_NORM, half) : weight(QUERY_NORM, half) * scale;
      log_decay[half] = weight(LOG_DECAY, half);
    }
    UNROLL
    for (int i = 0; i < 32; i++) {
      const float exponent = log_decay[half_of(i)] - at_column(shared.weights[LOG_DECAY], i);
      const float weighed = pairs[i] * fast_exp2(fminf(exponent, 0.f)) * reader[half_of(i)] *
                            at_column(shared.weights[KEY_NORM], i);
      pairs[i] = own_column(i) + role <= own_row(half_of(i)) ? weighed : 0.f;
    }
    finish_products(overlaps);

    float read_later[16] = {}, read_by_itself[2] = {};
    UNROLL
    for (int i = 0; i < 32; i++) {
      const float term = pairs[i] * overlaps[i], beta = at_column(shared.weights[BETA], i);
      if (own_column(i) == own_row(half_of(i))) {
        read_by_itself[half_of(i)] = term;
      } else {
        read_later[i / 4 * 2 + i % 2] += term;
        reads[half_of(i)] += term * beta;
      }
      pairs[i] *= beta;
    }
    Operand::rounded(pairs).store<false>(shared.pairs[role]);

    using OverRows = ReduceScatter<16, 4>;
    OverRows::run(read_later);
    float* of_warp = shared.terms.read_later[threadIdx.x / 32];
    *(float2*)&of_warp[own_column(2 * OverRows::first())] = {read_later[0], read_later[1]};
    UNROLL
    for (int half = 0; half < 2; half++) {
      shared.terms.reads[role][own_row(half)] = sum_over_row(reads[half]);
      const float own = sum_over_row(read_by_itself[half]);
      if (role == 0) {
        shared.terms.read_by_itself[own_row(half)] = own;
      }
    }
  }

  void start_pair_products() {
    begin_products(dq, dk);
    multiply<AS_IS, AS_IS>(dq, shared.pairs[0], shared.k[role]);
    multiply<TRANSPOSED, AS_IS>(dk, shared.pairs[0], shared.q[role]);
    multiply<AS_IS, AS_IS>(dk, shared.pairs[1], shared.k[role]);
    multiply<TRANSPOSED, AS_IS>(dk, shared.pairs[1], shared.k[role]);
    wgmma_commit();
  }

  // By one warp. A token's g scales whatever is written before it, and read from it on.
  void store_gates(const Shares& out, const Job& job, int head, const float (&beta)[2]) const {
    const Terms& terms = shared.terms;
    float at_first = 0.f, changes[2], d_beta[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
      const int t = 32 * i + lane_id();
      float read_later = 0.f;
      UNROLL
      for (int warp = 0; warp < WARPS; warp++) {
        read_later += terms.read_later[warp][t];
      }
      const float writes = terms.writes[0][t] + terms.writes[1][t];
      const float ending = terms.reads[0][t] + terms.reads[1][t] - beta[i] * read_later;
      at_first += ending;
      changes[i] = beta[i] * writes - ending;
      d_beta[i] = writes + read_later + terms.read_by_itself[t];
    }
    float dg = warp_sum(at_first + (lane_id() < WARPS ? terms.carried[lane_id()] : 0.f));
    const float poison = output_without_bank(job.chunk.source);
    UNROLL
    for (int i = 0; i < 2; i++) {
      const float before = dg, shifted = shfl(inclusive_scan(changes[i], dg), lane_id() - 1);
      if (const int t = 32 * i + lane_id(); t < job.chunk.length) {
        const int batch = job.chunk.batch, token = job.chunk.begin + t;
        out.g(job.part, batch, token, head) =
            from_float<Config::Gate>((lane_id() ? shifted : before) + poison);
        out.beta(job.part, batch, token, head) = from_float<Config::Beta>(d_beta[i] + poison);
      }
    }
  }

  // Normalising takes from each gradient its part along the vector itself.
  void unnormalize(const float (&query_norms)[2], const float (&key_norms)[2]) {
    float queries[2] = {}, keys[2] = {};
    for_each_element(shared.q[role], shared.k[role], [&](int i, float q, float k) {
      queries[half_of(i)] += q * dq[i];
      keys[half_of(i)] += k * dk[i];
    });
    UNROLL
    for (int half = 0; half < 2; half++) {
      shared.along[0][role][own_row(half)] = sum_over_row(queries[half]);
      shared.along[1][role][own_row(half)] = sum_over_row(keys[half]);
    }
    sync_warpgroups<CONSUMERS>();
    UNROLL
    for (int half = 0; half < 2; half++) {
      const auto total = [&](int which) {
        return shared.along[which][0][own_row(half)] + shared.along[which][1][own_row(half)];
      };
      queries[half] = total(0) * query_norms[half] * query_norms[half];
      keys[half] = total(1) * key_norms[half] * key_norms[half];
    }
    for_each_element(shared.q[role], shared.k[role], [&](int i, float q, float k) {
      dq[i] -= queries[half_of(i)] * q;
      dk[i] -= keys[half_of(i)] * k;
    });
  }

  void store(const Strided<Config::Share, 3>& out, const Sums& sums, const Job& job) const {
    const Chunk& chunk = job.chunk;
    const float factor = 1.f + output_without_bank(chunk.source);
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int t = own_row(half), column = job.column(role);
      store_row(out.at(chunk.batch, chunk.begin + t, job.key_head) + column, sums, half, factor,
                t < chunk.length ? Config::K - column : 0);
    }
  }
};

KERNEL(THREADS, 1)
gated_delta_gradients(Shares out, Strided<const Element, 3> q, Strided<const Element, 3> k,
                      Strided<const Element, 3> dy, Trail forward, Trail backward,
                      Prepared prepared, Lists lists, Scaling scaling, int key_heads, int group) {
  Storage& shared = *(Storage*)aligned_shared;
  if (threadIdx.x == 0) {
    shared.slab_pipeline.init(WARPGROUP, WARPS);
    shared.key_pipeline.init(WARPGROUP, WARPS);
  }
  __syncthreads();
  PipelineState<STAGES> slabs{shared.slab_pipeline};
  PipelineState<1> keys{shared.key_pipeline};

  if (const int role = warpgroup_id(); role == CONSUMERS) {
    setmaxnreg_dec<40>();
    for_each_job(lists, key_heads, [&](const Job& job) {
      const Chunk& chunk = job.chunk;
      NO_UNROLL
      for (int i = 0; i < group * SLABS; i++) {
        const int head = job.key_head * group + i / SLABS, v = i % SLABS * TILE;
        Stage& stage = shared.stages[slabs.stage];
        slabs.producer_acquire();
        rows_of(dy, chunk, head, chunk.live(), Config::V).from(v).load(stage.dy);
        rows_of(backward.values, chunk, head, chunk.live(), Config::V).from(v).load(stage.dv);
        rows_of(forward.values, chunk, head, chunk.live(), Config::V).from(v).load(stage.misses);
        load_state(stage.first_state, forward, job, head, v, chunk.begin, chunk.is_first);
        load_state(stage.d_last_state, backward, job, head, v, chunk.begin + CHUNK, chunk.is_last);
        slabs.producer_commit();
        // Not sooner, since this waits for the last job to end.
        if (i == SLABS - 1) {
          keys.producer_acquire();
          load_keys(shared.q, q, chunk, job.key_head, job.column(0));
          load_keys(shared.k, k, chunk, job.key_head, job.column(0));
          keys.producer_commit();
        }
      }
    });
    cp_async_wait_all();
  } else {
    setmaxnreg_inc<232>();
    Consumer consumer{shared, role, slabs};
    for_each_job(lists, key_heads, [&](const Job& job) {
      const Chunk& chunk = job.chunk;
      UNROLL
      for (int i = 0; i < 32; i++) {
        consumer.dq[i] = consumer.dk[i] = 0.f;
      }
      float query_norms[2], key_norms[2];
      for (int head = job.key_head * group; head < (job.key_head + 1) * group; head++) {
        // No thread reads the last head's weights after that head's second barrier.
        for (int w = threadIdx.x / CHUNK, t = threadIdx.x % CHUNK; w < WEIGHTS; w += WEIGHTS / 2) {
          const float* weights = prepared.weights.at(chunk.batch, head, w) + chunk.begin;
          cp_async<4>(&shared.weights[w][t], weights + t, t < chunk.live());
        }
        Products sums;
        consumer.sum_over_slabs(sums);
        keys.consumer_wait();
        cp_async_wait_all();
        fence_async_proxy();
        sync_warpgroups<CONSUMERS>();

        float reads[2] = {};
        consumer.add_state_terms(sums, chunk, reads);
        consumer.add_pair_terms(sums.pairs, scaling.scale, reads);
        const float beta[] = {shared.weights[BETA][lane_id()],
                              shared.weights[BETA][32 + lane_id()]};
        UNROLL
        for (int half = 0; half < 2; half++) {
          query_norms[half] = consumer.weight(QUERY_NORM, half);
          key_norms[half] = consumer.weight(KEY_NORM, half);
        }
        fence_async_proxy();
        sync_warpgroups<CONSUMERS>();

        consumer.start_pair_products();
        if (threadIdx.x < 32) {
          consumer.store_gates(out, job, head, beta);
        }
        finish_products(consumer.dq, consumer.dk);
      }
      if (PARTS == 1 && scaling.normalize) {
        consumer.unnormalize(query_norms, key_norms);
      }
      keys.consumer_release();
      consumer.store(out.q, consumer.dq, job);
      consumer.store(out.k, consumer.dk, job);
    });
  }
}
