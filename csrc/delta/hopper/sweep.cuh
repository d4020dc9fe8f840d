// What the sweeps share: the pipeline of chunks, and a state in a warpgroup's registers.
//
// A consumer warpgroup keeps a slab of one state, 64 columns of V, transposed in its accumulators.
// Every product then has the result of the last as its left operand, straight from registers.
// The last warpgroup is the producer. It loads the chunks ahead, and stores their results.
//
// It takes Element, K, V, CONSUMERS and SHARED_BUDGET from the kernel's Config.
#pragma once
#include "common/ptx_tma.cuh"
#include "delta/hopper/chunk.cuh"

constexpr int CONSUMERS = Config::CONSUMERS;
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int BLOCKS_PER_STATE = ceil_div(Config::V, CONSUMERS* TILE);

struct Stage {
  Tile k[KEY_TILES], q[KEY_TILES];
  PiecedTile triangles[TRIANGLES];
  Tile values[CONSUMERS];  // v or dy. A consumer's result leaves through the same tile.
  float weights[SWEEP_WEIGHTS][CHUNK];
  Rows<Element> results[CONSUMERS];  // where those go

  Tile& own_values() { return values[CONSUMERS > 1 ? threadIdx.x / WARPGROUP : 0]; }

  // A thread stores the pieces that its own cp.async would load, so those need no barrier.
  void store_results() {
    UNROLL
    for (int i = 0; i < CONSUMERS; i++) {
      const Rows<Element> rows = results[i];
      rows.store(values[i]);
    }
  }
};

template <int COUNT>
struct StorageOf {
  Stage stages[COUNT];
  Pipeline<COUNT> pipeline;
};
constexpr int STAGES = stages_that_fit<StorageOf, Config::SHARED_BUDGET, 4>();
using Storage = StorageOf<STAGES>;
EXPORT_SHARED_SIZE(Storage);

// A block's part of one state.
struct Job {
  Span span;
  int head;
  int column;  // the first of V: the block's for the producer, and its own for a consumer

  int chunks() const { return ceil_div(span.end - span.begin, CHUNK); }
  Chunk chunk(int i) const { return chunk_of(span, i * CHUNK, CHUNK); }
};

// A block's place among those that share out a sweep.
struct Place {
  unsigned block, blocks;
};

template <class Work>
void for_each_job(const Lists& lists, int heads, Place place, int column, Work work) {
  const unsigned jobs = unsigned(lists.sequence_count()) * heads * BLOCKS_PER_STATE;
  for (unsigned job = place.block; job < jobs; job += place.blocks) {
    const unsigned state = job / BLOCKS_PER_STATE;
    const int first = job % BLOCKS_PER_STATE * CONSUMERS * TILE;
    work(Job{lists.sequences[state / heads], int(state % heads), first + column});
  }
}

// A tensor of tokens, and the same as TMA sees it: with all of a token's heads in one row.
struct Input {
  const Strided<const Element, 3>& rows;
  const TensorMap& map;
};

// What the producer reads. Whole chunks come by TMA where `by_tma` allows, which leaves the SM's
// load unit to the consumers. The others need cp.async, which can stop at any token.
struct Inputs {
  Input q, k, values;
  const Prepared& prepared;
  const Lists& lists;
  int key_heads, group;
  bool by_tma;

  // How many chunks in a row are prepared, from this one on. Asking takes half as long as a chunk
  // does, so a warp asks about 32 at once.
  int prepared_from(const Job& job, int first) const {
    const int own = first + lane_id();
    const int* count = &lists.chunks[job.span.first_chunk + own].prepared_heads;
    const bool is_prepared = own < job.chunks() && read_count(count) == key_heads;
    __syncwarp();  // so that each lane sees what the others have been told of
    const unsigned lacking = ballot(!is_prepared);
    return lacking ? __ffs(lacking) - 1 : 32;
  }

  template <int COUNT>
  static void load_whole(Tile (&tiles)[COUNT], const Input& x, const Chunk& chunk, int column,
                         Mbarrier& full) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      tma_load(&tiles[i], x.map, {column + i * TILE, chunk.begin, chunk.batch}, full, false);
    }
  }

  // It also stores the stage's last results, which lie where the values are to go.
  template <bool WITH_QUERIES>
  void load_tokens(Stage& stage, const Job& job, const Chunk& chunk, Mbarrier& full) const {
    const int key_head = job.head / group;
    const bool is_whole = by_tma && chunk.live() == CHUNK;
    const bool leads = thread_in_warpgroup() == 0;
    if (leads) {
      constexpr int BYTES = (1 + WITH_QUERIES) * sizeof(stage.k) + sizeof(stage.values);
      arrive_expect_bytes(full, is_whole ? BYTES : 0);
      if (is_whole) {
        load_whole(stage.k, k, chunk, key_head * Config::K, full);
      }
      if (is_whole && WITH_QUERIES) {
        load_whole(stage.q, q, chunk, key_head * Config::K, full);
      }
    }
    stage.store_results();
    if (is_whole) {
      sync_warpgroups();
      if (leads) {
        load_whole(stage.values, values, chunk, job.head * Config::V + job.column, full);
      }
      return;
    }
    load_keys(stage.k, k.rows, chunk, key_head);
    if constexpr (WITH_QUERIES) {
      load_keys(stage.q, q.rows, chunk, key_head);
    }
    UNROLL
    for (int i = 0; i < CONSUMERS; i++) {
      rows_of(values.rows, chunk, job.head, chunk.live(), Config::V)
          .from(job.column + i * TILE)
          .load(stage.values[i]);
    }
  }

  template <bool WITH_QUERIES>
  void load_prepared(Stage& stage, const Job& job, const Chunk& chunk) const {
    UNROLL
    for (int i = 0; i < (WITH_QUERIES ? TRIANGLES : READINGS); i++) {
      const auto& all = prepared.triangles;
      stage.triangles[i].load(
          all.at(chunk.batch, job.head, i * TILE / PIECE, chunk.begin), all.strides[2],
          [&](int t, int piece) { return t < chunk.live() && piece <= t / PIECE; });
    }
    const int t = thread_in_warpgroup() % CHUNK, first = thread_in_warpgroup() / CHUNK;
    UNROLL
    for (int w = 0; w < SWEEP_WEIGHTS; w += 2) {
      const float* weights = prepared.weights.at(chunk.batch, job.head, first + w);
      cp_async<4>(&stage.weights[first + w][t], weights + chunk.begin + t, t < chunk.live());
    }
  }
};

// A consumer's slab of a state, or of its gradient.
struct Slab {
  Sums tiles[KEY_TILES];

  // Calls `visit(sum, k, v)` for those of a thread's sums that lie inside the state.
  template <class Visit>
  void for_each(int first_column, Visit visit) {
    if (first_column + 16 * own_band() < Config::V) {
      UNROLL
      for (int i = 0; i < Config::K / 2; i++) {
        visit(tiles[i / 32][i % 32], own_column(i), first_column + own_row(half_of(i)));
      }
    }
  }

  template <class Source>
  void load(const Strided<const Source, 4>& source, const Job& job) {
    UNROLL
    for (int i = 0; i < 32 * KEY_TILES; i++) {
      tiles[i / 32][i % 32] = output_without_bank(job.span.source);
    }
    if (source.data && job.span.source >= 0) {
      for_each(job.column, [&](float& sum, int k, int v) {
        sum = to_float(source(job.span.source, job.head, k, v));
      });
    }
  }

  template <class Target>
  void store(const Strided<Target, 4>& target, const Job& job) {
    if (target.data && job.span.target != NO_TARGET) {
      for_each(job.column, [&](float& sum, int k, int v) {
        target(job.span.target, job.head, k, v) = from_float<Target>(sum);
      });
    }
  }

  // As the state just before token t.
  void leave_in(const Trail& trail, const Job& job, int t) const {
    if (job.column + 16 * own_band() < Config::V) {
      Element* first = trail.between.at(job.span.batch, t / CHUNK, job.head) +
                       (job.column + own_row(0)) * PIECE + own_column(0);
      UNROLL
      for (int i = 0; i < Config::K / 2; i += 2) {
        const float* pair = &tiles[i / 32][i % 32];
        *(unsigned*)(first + (i / 4 * Config::V + 8 * half_of(i)) * PIECE) =
            pack<Element>(pair[0], pair[1]);
      }
    }
  }

  void scale(float factor) {
    UNROLL
    for (int i = 0; i < 32 * KEY_TILES; i++) {
      tiles[i / 32][i % 32] *= factor;
    }
  }

  // Calls `start(rounded tiles, the first one's number)`, which starts products that read them.
  // A wide state leaves too few registers to round it all at once.
  static constexpr int ROUNDED = KEY_TILES <= 2 ? KEY_TILES : 1;
  template <class Start>
  void read(Operand (&rounded)[ROUNDED], Start start) const {
    UNROLL
    for (int first = 0; first < KEY_TILES; first += ROUNDED) {
      if (first) {
        finish_products(rounded);
      }
      UNROLL
      for (int i = 0; i < ROUNDED; i++) {
        rounded[i] = Operand::rounded(tiles[first + i]);
      }
      start(first);
    }
  }

  // Starts sums = this @ keys^T over the tiles that are rounded, as one batch.
  static void multiply_keys(Sums& sums, const Operand (&rounded)[ROUNDED], Tile* keys, int first) {
    UNROLL
    for (int i = 0; i < ROUNDED; i++) {
      multiply<TRANSPOSED>(sums, rounded[i], keys[first + i], first + i);
    }
    wgmma_commit();
  }

  // Starts this += weights @ keys, as one batch.
  void add(const Operand& weights, Tile* keys) {
    UNROLL
    for (int i = 0; i < KEY_TILES; i++) {
      multiply<AS_IS>(tiles[i], weights, keys[i]);
    }
    wgmma_commit();
  }
};

// Starts sums = x @ the chunk's inverse, as one batch.
template <Form FORM>
void multiply_by_inverse(Sums& sums, const Operand& x, Stage& stage) {
  multiply<FORM>(sums, x, stage.triangles[INVERSE_LOW], false);
  multiply<FORM>(sums, x, stage.triangles[INVERSE_HIGH]);
  wgmma_commit();
}

// Hands a consumer's result for a chunk to the producer. Its columns are tokens.
inline void hand_over(const Strided<Element, 3>& out, const Operand& result, Stage& stage,
                      const Job& job, const Chunk& chunk) {
  const int consumer = threadIdx.x / WARPGROUP;
  result.store<true>(stage.values[consumer]);
  if (thread_in_warpgroup() == 0) {
    stage.results[consumer] =
        rows_of(out, chunk, job.head, chunk.length, Config::V).from(job.column);
  }
}

enum Direction { FORWARD, BACKWARD };

// Runs a block's part of a sweep. A consumer calls `advance(slab, stage, job, chunk)`.
// With AWAITS_CHUNKS, the producer waits for each chunk to be prepared.
template <Direction DIRECTION, bool WITH_QUERIES, bool AWAITS_CHUNKS, class Source, class Target,
          class Advance>
void sweep(const Inputs& inputs, const Strided<const Source, 4>& source,
           const Strided<Target, 4>& target, Place place, Advance advance) {
  const Lists& lists = inputs.lists;
  const int heads = inputs.key_heads * inputs.group;
  Storage& shared = *(Storage*)aligned_shared;
  if (threadIdx.x == 0) {
    shared.pipeline.init(WARPGROUP + 1, CONSUMERS * BANDS);
    for (int i = 0; i < STAGES * CONSUMERS; i++) {
      shared.stages[i / CONSUMERS].results[i % CONSUMERS] = {};
    }
    fence_async_proxy();
  }
  __syncthreads();
  PipelineState<STAGES> pipe{shared.pipeline};
  const auto chunk_at = [](const Job& job, int i) {
    return job.chunk(DIRECTION == BACKWARD ? job.chunks() - 1 - i : i);
  };

  if (const int role = warpgroup_id(); role == CONSUMERS) {
    if constexpr (CONSUMERS > 1) {
      setmaxnreg_dec<72>();
    }
    for_each_job(lists, heads, place, 0, [&](const Job& job) {
      int prepared = job.span.source >= 0 ? 0 : job.chunks();  // as far as this warp knows
      for (int i = 0; i < job.chunks(); i++) {
        Stage& stage = shared.stages[pipe.stage];
        while (AWAITS_CHUNKS && prepared <= i) {
          prepared += inputs.prepared_from(job, prepared);
        }
        pipe.producer_acquire();
        inputs.load_tokens<WITH_QUERIES>(stage, job, chunk_at(job, i), pipe.full());
        inputs.load_prepared<WITH_QUERIES>(stage, job, chunk_at(job, i));
        pipe.producer_commit();
      }
    });
    for (int i = 0; i < STAGES; i++, pipe.advance()) {
      pipe.producer_acquire();
      shared.stages[pipe.stage].store_results();
    }
  } else {
    if constexpr (CONSUMERS > 1) {
      setmaxnreg_inc<216>();
    }
    for_each_job(lists, heads, place, role * TILE, [&](const Job& job) {
      Slab slab;
      slab.load(source, job);
      for (int i = 0; i < job.chunks(); i++) {
        Stage& stage = shared.stages[pipe.stage];
        pipe.consumer_wait();
        fence_async_proxy();
        advance(slab, stage, job, chunk_at(job, i));
        pipe.consumer_release();
      }
      slab.store(target, job);
    });
  }
}
