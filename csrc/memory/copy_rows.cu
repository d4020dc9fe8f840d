// Copies some rows of a pool to others: pool[targets] = pool[sources].
// A block owns the same few vectors of every row. It reads all the sources before it writes a
// target, so rows may trade places, as beams do. Bound by GPU memory.
//
// Macros: Bank, Source, Target (types); VEC (elements in a vector); CAPACITY (vectors that a block
// can stage).
#include "common/sequence.cuh"

constexpr int THREADS = 256;
constexpr int PER_THREAD = CAPACITY / THREADS;

KERNEL(THREADS)
copy_rows(Strided<Bank, 3> pool, Strided<const Source, 1> sources, Strided<const Target, 1> targets,
          int pairs, int vectors_per_block, i64 pool_rows, int H, int S, int D) {
  Vec<Bank, VEC> staged[PER_THREAD];
  Bank* destinations[PER_THREAD] = {};
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    const int job = i * THREADS + threadIdx.x;
    const int pair = job / vectors_per_block;
    const i64 element = (i64(blockIdx.x) * vectors_per_block + job % vectors_per_block) * VEC;
    const i64 slot = element / D;  // counted through all the heads
    if (pair >= pairs || slot >= i64(H) * S) {
      continue;
    }
    const i64 source = sources(pair);
    const i64 target = targets(pair);
    if (in_range(source, pool_rows) && in_range(target, pool_rows) && source != target) {
      staged[i].load_streaming(pool.at(source, slot / S, slot % S) + element % D);
      destinations[i] = pool.at(target, slot / S, slot % S) + element % D;
    }
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < PER_THREAD; i++) {
    if (destinations[i]) {
      store_words<VEC * sizeof(Bank)>(destinations[i], staged[i].words);
    }
  }
}
