// Finds the PairSums (pair_gradients.cuh) of the long runs, with one read of dA or dB for both ends
// of a pair. As in the forward, the pairs end where the writes have decayed to nothing.
//
// A block owns one run at a time, as a table with a row for each entry and a column for each write.
// Its warps take turns at the rows. Bound by L2, of whose sectors a sparse run uses little.
//
// Macros: those of chunk.cuh; Operand (the type of A and B); WARPS (in a block).
#include "memory/long_chunks/backward/pair_gradients.cuh"

constexpr int ROWS = 8;  // that a warp takes at once

struct Row {
  const float* d_row;
  float weight;
  int writes;  // before the entry
  LogDecay log_decay;
};

// Adds the rows' pairs with 32 writes, one for each lane, to `row_sums`. Returns this lane's column
// sum, which like the write's weight lacks the fraction of its log-decay.
inline float add_tile(float (&row_sums)[ROWS], const Row (&rows)[ROWS], Write write, int column) {
  Vec<float, 1> gradients[ROWS];
  UNROLL
  for (int r = 0; r < ROWS; r++) {
    gradients[r].load_streaming(rows[r].d_row + write.token(), column < rows[r].writes);
  }
  float column_sum = 0.f;
  UNROLL
  for (int r = 0; r < ROWS; r++) {
    if (column < rows[r].writes) {
      const float decayed = gradients[r][0] * write.decay_until(rows[r].log_decay);
      row_sums[r] += decayed * write.weight;
      column_sum += decayed * rows[r].weight;
    }
  }
  return column_sum;
}

// Lane r gives row r. Returns the sum of row ReduceScatter<ROWS, 1>::first().
inline float sum_row_pairs(float* column_sums, const Row& own, const Write* writes) {
  Row rows[ROWS];
  UNROLL
  for (int r = 0; r < ROWS; r++) {
    rows[r] = {shfl(own.d_row, r), shfl(own.weight, r), shfl(own.writes, r),
               shfl(own.log_decay, r)};
  }
  const int columns = __reduce_max_sync(ALL_LANES, unsigned(own.writes));
  float row_sums[ROWS] = {};
  int column = (ceil_div(columns, 32) - 1) * 32 + lane_id();
  for (Write next = writes[max(min(column, columns - 1), 0)]; column >= 0; column -= 32) {
    const Write write = next;
    next = writes[max(column - 32, 0)];
    column_sums[column] += add_tile(row_sums, rows, write, column);
    if (shfl(write.decay_until(rows[0].log_decay), 0) < NEGLIGIBLE_DECAY<Operand>) {
      break;
    }
  }
  ReduceScatter<ROWS, 1>::run(row_sums);
  return row_sums[0];
}

// Each warp has C floats of dynamic shared memory, for its part of the column sums.
KERNEL(32 * WARPS, 3)
long_run_gradients(ChunkShape shape, int blocks_per_chunk, int* long_runs,
                   const BackwardEntry* __restrict__ entries, RunExtent* run_extents,
                   const Write* __restrict__ writes, Strided<const float, 1> d_pairs,
                   PairSums* pair_sums) {
  const int lane = lane_id();
  const int warp = threadIdx.x / 32;
  const i64 chunk = blockIdx.x / blocks_per_chunk;
  const WorkList runs = long_runs_of(long_runs, shape, chunk);
  const PairGradients pairs = {d_pairs, chunk, shape.C};
  entries += chunk * shape.entries();
  run_extents += chunk * shape.entries();
  writes += chunk * shape.entries();
  pair_sums += chunk * shape.entries();
  float* column_sums = (float*)dynamic_shared;

  for (int job = blockIdx.x % blocks_per_chunk; job < runs.count(); job += blocks_per_chunk) {
    const int begin = runs[job];
    const RunExtent run = run_extents[begin];
    const auto writes_before = [&](int i) { return run_extents[i].writes_end - run.writes_begin; };
    const int columns = writes_before(run.end - 1);
    for (int column = lane; column - lane < columns; column += 32) {
      column_sums[warp * shape.C + column] = 0.f;
    }

    for (int top = begin + warp * ROWS; top < run.end; top += WARPS * ROWS) {
      const int i = top + lane % ROWS;
      const BackwardEntry entry = entries[min(i, run.end - 1)];
      const Row own = {pairs.row_of(entry), entry.weight, i < run.end ? writes_before(i) : 0,
                       entry.log_decay};
      const float sum = sum_row_pairs(column_sums + warp * shape.C, own, writes + run.writes_begin);
      const int summed = top + ReduceScatter<ROWS, 1>::first();
      if (lane % (32 / ROWS) == 0 && summed < run.end) {
        pair_sums[summed].from_earlier = sum;
      }
    }
    __syncthreads();

    for (int i = begin + threadIdx.x; i < run.end; i += 32 * WARPS) {
      const int column = writes_before(i);
      float sum = 0.f;
      for (int w = 0; w < WARPS && column < columns; w++) {
        sum += column_sums[w * shape.C + column];
      }
      pair_sums[i].from_later = sum * fast_exp2(-entries[i].log_decay.fraction);
      run_extents[i].pairs_are_summed = 1;
    }
    __syncthreads();
  }
}
