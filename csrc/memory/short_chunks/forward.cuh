// The forward sweep over short chunks. For each chunk, from the bank M at its start:
//   r     = v - (what the writes retrieve from M)
//   u     = r - N (beta r)
//   y     = (what the reads retrieve from M) + B (beta u)
//   M[s]  = decay * M[s] + k * beta u, for each write in the run of slot s
// A block owns one slab of one head, and goes through all the chunks of its sequences. Bound by
// reading and writing rows in GPU memory.
#pragma once
#include "memory/short_chunks/gather.cuh"
#include "memory/short_chunks/pair_square.cuh"
#include "memory/short_chunks/residual.cuh"
#include "memory/short_chunks/walk.cuh"

template <class State>
struct ForwardStorage {
  PairSquare pairs;
  Tile delta;  // beta u
  Tile beta_r;
  WalkStorage<State> walk;
};

// All are [B, T, H, D].
struct Values {
  Strided<const Value, 3> v;
  Strided<Value, 3> y;  // absent without reads
  Strided<f16, 3> u;    // Residuals, which only training keeps
};

// Finds u and y, and leaves beta u in shared.delta.
template <class State>
void solve_tokens(ForwardStorage<State>& shared, const State& state, const Chunk& chunk,
                  const Values& values) {
  const Columns& columns = state.columns;
  shared.pairs.start_loading(chunk.tables.pairs, chunk.span.length());
  Vec<Value, VEC> v;
  v.load_streaming(chunk.piece_of(values.v, columns), chunk.has_piece(columns));

  const Gathered gathered = gather(state, chunk);
  Piece u = Piece::of(v);
  u.add(-1.f, gathered.by_writes);
  shared.beta_r.set_own(u.times(chunk.beta()));
  cp_async_wait_all();
  __syncthreads();

  u.add(-1.f, shared.pairs.n_times(shared.beta_r));
  if (values.u.data) {
    // The bank gets u as it is kept, so the backward's replay finds the same bank.
    const Residual kept = Residual::of(u);
    u = kept.value();
    if (chunk.has_piece(columns)) {
      kept.store(chunk.piece_of(values.u, columns));
    }
  }
  shared.delta.set_own(u.times(chunk.beta()));
  __syncthreads();

  if constexpr (READS > 0) {
    Piece y = shared.pairs.b_times(shared.delta);
    UNROLL
    for (int i = 0; i < VEC; i++) {
      y.x[i] += gathered.by_reads.x[i] + chunk.token.fill;
    }
    if (chunk.has_piece(columns)) {
      y.store(chunk.piece_of(values.y, columns));
    }
  }
}

template <class State>
void apply_writes(ForwardStorage<State>& shared, State& state, const Chunk& chunk) {
  const auto walk = [&](const auto& run, TeamRow row, float) {
    run.for_each_group([&](const StepGroup& steps) {
      const Operand own(steps.own.weight(), steps.own.token());
      steps.for_each([&](int lane) {
        const Operand write = own.of_lane(lane);
        const float decay = from_lane<TEAM_LANES>(steps.own.decay, lane);
        apply_write(row, decay, write.weight(), shared.delta[write.row()]);
      });
    });
    const CachePolicy policy = run.cache_policy();
    if (run.exists()) {
      state.store(run.slot, row, policy);
    }
  };
  for_each_run<Direction::FORWARD>(shared.walk, state, chunk, nullptr, walk);
}

template <class State>
void sweep_sequence(State& state, const Span& sequence, const Shape& shape, const Tables& tables,
                    const Values& values) {
  auto& shared = *(ForwardStorage<State>*)dynamic_shared;
  for (Span span = sequence.chunk_from(sequence.begin); span.length();) {
    const Chunk chunk(span, shape, tables);
    span = sequence.chunk_from(span.end);
    prefetch_first_runs(chunk.span, shape, tables);
    solve_tokens(shared, state, chunk, values);
    apply_writes(shared, state, chunk);
  }
}
