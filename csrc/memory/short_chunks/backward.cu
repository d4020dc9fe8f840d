// The backward over short chunks. It stores no version of the bank, and instead sweeps twice:
//  1. From the last chunk to the first, it carries the bank's gradient dM, and finds dv, the
//     gradient of beta, and the part of dk that comes from dM.
//  2. From the first chunk to the last, it replays the bank M from the residuals u, and finds dq
//     and the rest of dk.
// The gradient of a write's g is dM . M just before that write, so it needs both at once. But each
// entry changes that dot product only by terms that the two sweeps find anyway. So it is computed
// once for each slot, between the sweeps, and the second sweep keeps it up to date.
//
// A block owns one slab of one head, and goes through its sequences. Its dot products cover only
// its own columns: sum_slabs.cu adds them up. Bound by reading and writing rows in GPU memory.
//
// Macros: those that Chunking, Slab, SlabSums and Config read; Value, BankGradient, Offset (types).
#include "memory/short_chunks/gather.cuh"
#include "memory/short_chunks/pair_square.cuh"
#include "memory/short_chunks/residual.cuh"
#include "memory/short_chunks/scratch_state.cuh"
#include "memory/short_chunks/slab_sums.cuh"
#include "memory/short_chunks/walk.cuh"

struct Config {
  // Whether a worker adds up the gradients of its sequences' initial bank, which they all share.
  // Otherwise each sequence stores the gradient of its own bank.
  static constexpr bool SUMS_SEQUENCES = SUM_SEQUENCES;
};

// The bits of the ScratchState follow it.
struct SharedStorage {
  // An entry's source is its token's row of one of these two. It adds its weight times that to dM.
  Tile minus_dv;  // for a write
  Tile dy;        // for a read
  Tile delta;     // beta u
  float d_weights[C * ENTRIES];
  WalkStorage<ScratchState<Value>> walk;
  union {
    PairSquare pairs;            // in the first sweep
    float d_decays[C * WRITES];  // in the second
  };

  static int source_of(const Step& step) { return step.token() + (step.is_write() ? 0 : C); }
  const FloatRow& source(const Operand& step) const { return (&minus_dv[0])[step.row()]; }
  const FloatRow& delta_of(const Operand& step) const { return delta[step.row() % C]; }
};
EXPORT_SHARED_SIZE(SharedStorage);

// All are [B, T, H, D].
struct Values {
  Strided<const f16, 3> u;
  Strided<const Value, 3> dy;
  Strided<Value, 3> dv;
};

// All are [banks, H, S, D].
struct Banks {
  Strided<const Value, 3> initial;
  Strided<const Value, 3> d_final;     // absent if the final bank has no gradient
  Strided<BankGradient, 3> d_initial;  // starts as d_final, or as zeros
};

struct Scratch {
  CopyPair<Value>* rows;  // [blocks, S / 2]: dM in the first sweep, and M in the second
  float* dots;            // [blocks, S]: dM . M
  FloatRow* minus_dv;     // [slabs, H, B, T]: not rounded, since both sweeps need the same bits
};

class BackwardSweeps {
 public:
  BackwardSweeps(const Shape& shape, const Tables& tables, const Values& values,
                 const Scratch& scratch, const SlabSums& sums, const Block& block)
      : shape(shape),
        tables(tables),
        values(values),
        scratch(scratch),
        sums(sums),
        block(block),
        columns(block.slab, shape.D),
        shared(*(SharedStorage*)dynamic_shared),
        dots(in_register(scratch.dots + i64(blockIdx.x) * shape.S)),
        state(scratch.rows, &shared + 1, shape.S, columns) {}

  void run(const Span& sequence, int bank, const Banks& banks) {
    state.reset(banks.d_final, bank, block.h);
    for (Span span = sequence.chunk_until(sequence.end); span.length();) {
      const Chunk chunk(span, shape, tables);
      span = sequence.chunk_until(span.begin);
      prefetch_first_runs(chunk.span, shape, tables);
      find_dv(chunk);
      take_gradient_back(chunk);
    }

    finish_first_sweep(bank, banks);

    state.reset(banks.initial, bank, block.h);
    for (Span span = sequence.chunk_from(sequence.begin); span.length();) {
      const Chunk chunk(span, shape, tables);
      span = sequence.chunk_from(span.end);
      start_replay(chunk);
      prefetch_first_runs(span, shape, tables);
      __syncthreads();
      replay(chunk);
      finish_replay(chunk);
    }
  }

 private:
  const Shape& shape;
  const Tables& tables;
  const Values& values;
  const Scratch& scratch;
  const SlabSums& sums;
  const Block& block;
  const Columns columns;
  SharedStorage& shared;
  float* const dots;
  ScratchState<Value> state;

  // The index of a chunk's first token, in the tensors that are [slabs, H, B, T].
  i64 first_in_slab(const Span& chunk) const {
    return i64(block.slab) * shape.H * shape.B * shape.T + chunk.first_in_tables(shape);
  }

  struct TokenPieces {
    Residual u;
    Vec<Value, VEC> dy;
  };

  TokenPieces load_token_pieces(const Chunk& chunk) const {
    TokenPieces own;
    own.u.load(chunk.piece_of(values.u, columns), chunk.has_piece(columns));
    own.dy.load_streaming(chunk.piece_of(values.dy, columns), chunk.has_piece(columns));
    return own;
  }

  // With r = (what the writes retrieve from dM at the chunk's end) + B^T dy:
  //   d_delta = r - N^T (beta r)      dv = beta d_delta      d_beta = d_delta . u
  // Fills the three tiles.
  void find_dv(const Chunk& chunk) {
    shared.pairs.start_loading(chunk.tables.pairs, chunk.span.length());
    const TokenPieces own = load_token_pieces(chunk);
    Piece d_delta = gather(state, chunk).by_writes;
    shared.dy.set_own(Piece::of(own.dy));
    cp_async_wait_all();
    __syncthreads();

    Tile& beta_r = shared.delta;
    const float beta = chunk.beta();
    d_delta.add(1.f, shared.pairs.b_transposed_times(shared.dy));
    beta_r.set_own(d_delta.times(beta));
    __syncthreads();
    d_delta.add(-1.f, shared.pairs.n_transposed_times(beta_r));
    __syncthreads();

    const Piece u = own.u.value();
    const float d_beta = sum_of_lanes<PIECES>(d_delta.dot(u));
    shared.delta.set_own(u.times(beta));
    shared.minus_dv.set_own(d_delta.times(-beta));
    for_own_quads<WRITES>([&](int n) { quad_of<ENTRIES>(shared.d_weights, own_token(), n) = {}; });
    if (chunk.is_live) {
      const i64 token = first_in_slab(chunk.span) + own_token();
      scratch.minus_dv[token].set(own_piece(), d_delta.times(-beta));
      if (own_piece() == 0) {
        sums.d_betas[token] = d_beta;
      }
    }
    if (chunk.has_piece(columns)) {
      d_delta.times(beta).store(chunk.piece_of(values.dv, columns));
    }
    __syncthreads();
  }

  // Takes dM to the chunk's start, and stores dM . delta as the first part of each write's dk.
  void take_gradient_back(const Chunk& chunk) {
    const auto walk = [&](const auto& run, TeamRow d_row, float) {
      run.for_each_group([&](const StepGroup& steps) {
        const Operand own(steps.own.weight(), shared.source_of(steps.own));
        const bool writes = steps.is_live && steps.own.is_write();
        if (!ballot(writes)) {
          steps.for_each([&](int lane) {
            const Operand read = own.of_lane(lane);
            d_row.add(read.weight(), shared.source(read));
          });
          return;
        }
        float own_dot = 0.f;
        steps.for_each([&](int lane) {
          const Operand step = own.of_lane(lane);
          const float dot = d_row.dot(shared.delta_of(step));
          own_dot = lane == lane_in_team() ? dot : own_dot;
          d_row.add(step.weight(), shared.source(step));
          d_row.scale(from_lane<TEAM_LANES>(steps.own.decay, lane));
        });
        if (writes) {
          shared.d_weights[steps.own.entry()] = own_dot;
        }
      });
      const CachePolicy policy = run.cache_policy();
      if (run.exists()) {
        state.store(run.slot, d_row, policy);
      }
    };
    for_each_run<Direction::REVERSE>(shared.walk, state, chunk, nullptr, walk);
    store_sums<WRITES, ENTRIES>(sums.d_weights, shared.d_weights, chunk);
  }

  // dM is now the initial bank's gradient. This stores it, and starts each slot's dM . M.
  void finish_first_sweep(int bank, const Banks& banks) {
    struct InitialRow {
      Vec<Value, VEC> pieces[LANE_PIECES];
    };
    const int target = Config::SUMS_SEQUENCES ? block.worker : bank;
    const auto start = [&](int slot) {
      const Value* row = banks.initial.at(bank, block.h, max(slot, 0)) + columns.first;
      InitialRow initial;
      UNROLL
      for (int i = 0; i < LANE_PIECES; i++) {
        initial.pieces[i].load(row + piece_of_lane(i) * VEC, columns.has(piece_of_lane(i)));
      }
      return initial;
    };
    state.for_each_copy(start, [&](int slot, TeamRow d_row, const InitialRow& initial) {
      float dot = 0.f;
      UNROLL
      for (int i = 0; i < LANE_PIECES; i++) {
        dot += d_row.pieces[i].dot(Piece::of(initial.pieces[i]));
      }
      dot = sum_of_lanes<TEAM_LANES>(dot);
      if (slot == NO_SLOT) {
        return;
      }
      dots[slot] = dot;
      BankGradient* to = banks.d_initial.at(target, block.h, slot) + columns.first;
      if constexpr (Config::SUMS_SEQUENCES) {
        add_to_row((float*)to, d_row);
      } else {
        store_row(to, d_row, columns);
      }
    });
  }

  // Only this block adds to these columns, and a barrier lies between its sequences. So the sums
  // have a fixed order, and are atomic only so that nothing waits for them.
  void add_to_row(float* to, const TeamRow& row) const {
    UNROLL
    for (int i = 0; i < LANE_PIECES; i++) {
      UNROLL
      for (int column = 0; column < VEC; column += 4) {
        if (columns.has(piece_of_lane(i))) {
          add_four_floats(to + piece_of_lane(i) * VEC + column, row.pieces[i].x + column);
        }
      }
    }
  }

  // Each thread fills its own token's rows of the shared storage.
  void start_replay(const Chunk& chunk) {
    const i64 token = first_in_slab(chunk.span) + own_token();
    const TokenPieces own = load_token_pieces(chunk);
    const Piece minus_dv = chunk.is_live ? scratch.minus_dv[token].get(own_piece()) : Piece{};
    for_own_quads<ENTRIES>([&](int n) {
      const bool was_found = chunk.is_live && n < WRITES;
      quad_of<ENTRIES>(shared.d_weights, own_token(), n) =
          was_found ? quad_of<ENTRIES>(sums.d_weights, token, n) : float4{};
    });
    for_own_quads<WRITES>([&](int n) { quad_of<WRITES>(shared.d_decays, own_token(), n) = {}; });
    shared.delta.set_own(own.u.value().times(chunk.beta()));
    shared.minus_dv.set_own(minus_dv);
    shared.dy.set_own(Piece::of(own.dy));
  }

  // Takes M to the chunk's end, and finds the gradients of its entries.
  void replay(const Chunk& chunk) {
    const auto walk = [&](const auto& run, TeamRow row, float gradient_dot_row) {
      unsigned lanes_that_wrote = 0;
      run.for_each_group([&](const StepGroup& steps) {
        const bool writes = steps.is_live && steps.own.is_write();
        const unsigned writers = ballot(writes);
        const Operand own(writes ? steps.own.weight() : 0.f, shared.source_of(steps.own));
        float own_dot = 0.f;
        steps.for_each([&](int lane) {
          const Operand step = own.of_lane(lane);
          const float dot = row.dot(shared.source(step));
          own_dot = lane == lane_in_team() ? dot : own_dot;
          if (writers) {
            const float decay = from_lane<TEAM_LANES>(steps.own.decay, lane);
            apply_write(row, decay, step.weight(), shared.delta_of(step));
          }
        });
        finish_gradients(steps, steps.own.decay * own_dot, gradient_dot_row);
        lanes_that_wrote |= writers;
      });
      const CachePolicy policy = run.cache_policy();
      if (lanes_that_wrote >> (lane_id() - lane_in_team()) & ((1 << TEAM_LANES) - 1)) {
        state.store(run.slot, row, policy);
      }
      if (run.exists() && lane_in_team() == 0) {
        dots[run.slot] = gradient_dot_row;
      }
    };
    for_each_run<Direction::FORWARD>(shared.walk, state, chunk, dots, walk);
  }

  // Each lane finishes the gradients of its own step. `through_row` is that step's source times the
  // decayed row. `gradient_dot_row` goes from before the group's steps to after them.
  void finish_gradients(const StepGroup& steps, float through_row, float& gradient_dot_row) {
    const Step& step = steps.own;
    float change = 0.f;
    if (steps.is_live) {
      const float through_gradient = shared.d_weights[step.entry()];
      shared.d_weights[step.entry()] = through_gradient + through_row;
      change = step.weight() * (through_gradient - through_row);
    }
    float until_own = change;
    UNROLL
    for (int distance = 1; distance < TEAM_LANES; distance *= 2) {
      const float earlier = shfl(until_own, lane_id() - distance);
      until_own += lane_in_team() >= distance ? earlier : 0.f;
    }
    if (steps.is_live && step.is_write()) {
      shared.d_decays[step.token() * WRITES + step.place()] =
          gradient_dot_row + (until_own - change);
    }
    gradient_dot_row += from_lane<TEAM_LANES>(until_own, TEAM_LANES - 1);
  }

  void finish_replay(const Chunk& chunk) {
    store_sums<ENTRIES, ENTRIES>(sums.d_weights, shared.d_weights, chunk);
    if constexpr (SlabSums::DECAYS == WRITES) {
      store_sums<WRITES, WRITES>(sums.d_decays, shared.d_decays, chunk);
    } else {
      float sum = 0.f;
      for_own_quads<WRITES>([&](int n) {
        const float4 four = quad_of<WRITES>(shared.d_decays, own_token(), n);
        sum += (four.x + four.y) + (four.z + four.w);
      });
      sum = sum_of_lanes<PIECES>(sum);
      if (chunk.is_live && own_piece() == 0) {
        sums.d_decays[first_in_slab(chunk.span) + own_token()] = sum;
      }
    }
  }

  // Of a token's first COUNT floats, a thread takes four at a time. This calls visit(first) for
  // each.
  template <int COUNT, class Visit>
  static void for_own_quads(Visit visit) {
    UNROLL
    for (int n = 0; n < COUNT && works_by_token(); n += 4 * PIECES) {
      visit(n + 4 * own_piece());
    }
  }

  // In a table with WIDTH floats for each token.
  template <int WIDTH>
  static float4& quad_of(float* table, i64 token, int first) {
    return *(float4*)(table + token * WIDTH + first);
  }

  // Stores the first COUNT of each token's WIDTH sums.
  template <int COUNT, int WIDTH>
  void store_sums(float* table, float* from, const Chunk& chunk) const {
    const i64 token = first_in_slab(chunk.span) + own_token();
    if (chunk.is_live) {
      for_own_quads<COUNT>(
          [&](int n) { quad_of<WIDTH>(table, token, n) = quad_of<WIDTH>(from, own_token(), n); });
    }
  }
};

KERNEL(THREADS, 1)
sweep_backward(Shape shape, Workers workers, Tables tables, Values values, Banks banks,
               Scratch scratch, SlabSums sums) {
  const Block block(shape);
  BackwardSweeps sweeps(shape, tables, values, scratch, sums, block);
  block.for_each_sequence(
      shape, workers, [&](const Span& sequence, int bank) { sweeps.run(sequence, bank, banks); });
}
