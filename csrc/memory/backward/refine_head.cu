// One step of iterative refinement of the initial bank's gradient dM, over the first HEAD tokens.
//
// The recurrence damps a rounding error as it goes back through a slot's writes. The chunked form
// does not: it sums a whole chunk's. That shows where the first writes erase most of a slot, and so
// leave it a small gradient. With c[t] a slot's decay from the start through token t, the gradient
// after that token is (dM - sum over j < t of q c dy + sum over j <= t of k c dv) / c[t], and
// dv[t] should be beta k times that. What it lacks is solved for in float32, and taken off dM.
//
// Macros: those of chunk.cuh; HEAD; Bank, Operand (types).
#include "memory/chunk.cuh"

constexpr int THREADS = 32 * HEAD;

// Dividing by a decay amplifies the rounding of dM, so a token with a stronger one is left alone.
constexpr float MAX_LOG_DECAY = 1.5f;

struct HeadWrite {
  int slot;         // or -1
  float decayed;    // k c
  float undecayed;  // beta k / c, or 0 in a token that is left alone
};

// Of token t's undecayed writes with token j's decayed entries. The diagonal of `writes` is less 1.
struct HeadPair {
  float writes, reads;
};

// A block owns a stream. Bound by comparing slots in shared memory.
KERNEL(THREADS)
head_pairs(ChunkShape shape, const TokenInfo* tokens, const int* packed_slots,
           const EntryWeight* weights, HeadWrite* head_writes, HeadPair* pairs) {
  __shared__ int slots[HEAD][ENTRIES];
  __shared__ float decayed[HEAD][ENTRIES];
  __shared__ float undecayed[HEAD][WRITES];
  const int t = threadIdx.x / 32;
  const i64 first_token = i64(blockIdx.x) * shape.N * shape.C;
  weights += first_token * ENTRIES;
  for (int e = lane_id(); e < ENTRIES; e += 32) {
    slots[t][e] = packed_slots[(first_token + t) * ENTRIES + e];
  }
  __syncthreads();

  bool too_strong = false;
  for (int e = lane_id(); e < ENTRIES; e += 32) {
    float log_decay = 0.f;
    for (int j = 0; j <= t; j++) {
      int found = -1;
      for (int w = 0; w < WRITES; w++) {
        found = slots[j][w] == slots[t][e] ? w : found;
      }
      log_decay += found < 0 ? 0.f : weights[j * ENTRIES + found].log_decay;
    }
    const float weight = weights[t * ENTRIES + e].weight;
    decayed[t][e] = weight * expf(log_decay);
    if (e < WRITES) {
      undecayed[t][e] = tokens[first_token + t].beta * weight * expf(-log_decay);
      too_strong |= fabsf(log_decay) > MAX_LOG_DECAY;
    }
  }
  const bool left_alone = ballot(too_strong);
  for (int w = lane_id(); w < WRITES; w += 32) {
    undecayed[t][w] = left_alone ? 0.f : undecayed[t][w];
    head_writes[(blockIdx.x * i64(HEAD) + t) * WRITES + w] = {slots[t][w], decayed[t][w],
                                                              undecayed[t][w]};
  }
  __syncthreads();

  for (int j = 0; j < HEAD; j++) {
    float sums[2] = {};
    for (int w = lane_id(); w < WRITES; w += 32) {
      UNROLL_BY(32)
      for (int e = 0; e < ENTRIES; e++) {
        const float term = slots[j][e] == slots[t][w] ? undecayed[t][w] * decayed[j][e] : 0.f;
        sums[0] += e < WRITES ? term : 0.f;
        sums[1] += e < WRITES ? 0.f : term;
      }
    }
    const HeadPair pair = {warp_sum(sums[0]) - (j == t && !left_alone), warp_sum(sums[1])};
    if (lane_id() == 0) {
      pairs[(blockIdx.x * i64(HEAD) + t) * HEAD + j] = pair;
    }
  }
}

// A block owns 32 columns of a stream, and at first each warp a token. Bound by latency.
// `dv_dy` is `[2, streams, tokens, width]`.
KERNEL(THREADS)
refine_head(ChunkShape shape, int width, const HeadWrite* head_writes, const HeadPair* pairs,
            Strided<const Operand, 3> dv_dy, const float* dv_scales, const float* dy_scales,
            Strided<Bank, 2> d_banks) {
  __shared__ float corrections[HEAD][32];
  const int lane = lane_id();
  const int warp = threadIdx.x / 32;
  const unsigned stream = blockIdx.x / ceil_div(width, 32);
  const int own_column = blockIdx.x % ceil_div(width, 32) * 32 + lane;
  const int column = min(own_column, width - 1);
  const i64 first_token = i64(stream) * shape.N * shape.C;
  head_writes += stream * i64(HEAD * WRITES);
  pairs += stream * i64(HEAD * HEAD);

  float lacking = 0.f;
  UNROLL_BY(16)
  for (int w = 0; w < WRITES; w++) {
    const HeadWrite write = head_writes[warp * WRITES + w];
    const float gradient = to_float(d_banks.at(stream, max(write.slot, 0))[column]);
    lacking += write.slot < 0 ? 0.f : write.undecayed * gradient;
  }
  for (int j = 0; j <= warp; j++) {
    const HeadPair pair = pairs[warp * HEAD + j];
    const float dv = to_float(dv_dy.at(0, stream, j)[column]) * dv_scales[first_token + j];
    const float dy = to_float(dv_dy.at(1, stream, j)[column]) * dy_scales[first_token + j];
    lacking += pair.writes * dv - (j < warp ? pair.reads * dy : 0.f);
  }
  corrections[warp][lane] = lacking;

  for (int t = HEAD - 1; t >= 0; t--) {
    __syncthreads();
    const float correction = corrections[t][lane];
    if (warp < t) {
      corrections[warp][lane] -= pairs[warp * HEAD + t].writes * correction;
    }
    HeadWrite writes[WRITES / HEAD];
    float rows[WRITES / HEAD];
    UNROLL
    for (int i = 0; i < WRITES / HEAD; i++) {
      writes[i] = head_writes[t * WRITES + i * HEAD + warp];
      rows[i] = to_float(d_banks.at(stream, max(writes[i].slot, 0))[column]);
    }
    UNROLL
    for (int i = 0; i < WRITES / HEAD; i++) {
      if (writes[i].slot >= 0 && own_column < width && is_finite(correction)) {
        d_banks.at(stream, writes[i].slot)[column] =
            from_float<Bank>(rows[i] - writes[i].decayed * correction);
      }
    }
  }
}
