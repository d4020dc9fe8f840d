// Carries each slot's latest version on through the chunks that leave it alone, until its sequence
// ends. A thread owns one slot of one stream. Bound by GPU memory.
//
// Macros: those of chunk.cuh.
#include "memory/long_chunks/chunk.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS)
propagate_versions(ChunkShape shape, const TokenInfo* tokens, int* latest_versions, i64 jobs) {
  const i64 job = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 stream = job / shape.S;
  if (job >= jobs) {
    return;
  }
  int version = -1;
  for (i64 chunk = stream * shape.N; chunk < (stream + 1) * shape.N - 1; chunk++) {
    int& own = latest_versions[chunk * shape.S + job % shape.S];
    const bool has_new_sequence = tokens[(chunk + 1) * shape.C - 1].begin >= 0;
    if (own >= 0 || has_new_sequence) {
      version = own;
    }
    own = version;
  }
}
