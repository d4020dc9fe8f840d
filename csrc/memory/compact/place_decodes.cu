// Before the decode kernel: gives places to the slots that short requests write for the first time,
// and finds the Source of each write and read. A request gets all the places it needs, or none.
// A block owns one request, and a warp takes a head's tokens in order. Bound by latency.
#include "common/numeric.cuh"

struct Config {
  using WriteSlot = PLANNED;               // of `k_idx`
  using ReadSlot = PLANNED;                // of `q_idx`
  using Row = PLANNED;                     // of `rows`
  using Offset = PLANNED;                  // of `offsets`
  using Count = PLANNED;                   // of `commit`
  static constexpr int WRITES = PLANNED;   // of a token, rounded up to a multiple of 32
  static constexpr int READS = PLANNED;    // the same, and 0 without reads
  static constexpr int THREADS = PLANNED;  // a warp for each head, up to a limit
};

#include "memory/compact/allocator.cuh"

constexpr int THREADS = Config::THREADS;
constexpr int OWN_WRITES = Config::WRITES / 32;
constexpr int OWN_READS = Config::READS / 32;
constexpr int NO_CLAIM = -1;

// All are [B, T, H, .]. Between the two passes, `write_sources` holds each claim's number.
struct Entries {
  Strided<const Config::WriteSlot, 4> k_idx;
  Strided<const Config::ReadSlot, 4> q_idx;
  Strided<int, 3> write_sources;
  Strided<int, 3> read_sources;
  int W, R;
};

// One head of one token, as a lane holds it. An unused or bad entry has a slot of -1.
struct Token {
  int writes[OWN_WRITES];
  int reads[const_max(OWN_READS, 1)];
  bool is_skipped = false;  // as the decode kernel skips one with a bad write

  Token(const Entries& x, int b, int t, int h, int S) {
    UNROLL
    for (int i = 0; i < OWN_WRITES; i++) {
      const i64 slot = x.k_idx(b, t, h, min(entry(i), x.W - 1));
      writes[i] = entry(i) < x.W && in_range(slot, S) ? slot : -1;
      is_skipped |= !in_range(slot, S);
    }
    UNROLL
    for (int i = 0; i < OWN_READS; i++) {
      const i64 slot = x.q_idx(b, t, h, min(entry(i), x.R - 1));
      reads[i] = entry(i) < x.R && in_range(slot, S) ? slot : -1;
    }
    is_skipped = ballot(is_skipped);
  }

  static int entry(int i) { return i * 32 + lane_id(); }
};

struct Request {
  const Allocator& pool;
  const Entries& x;
  int b;
  Sequence tokens;

  template <class Visit>
  void for_own_tokens(Visit visit) const {
    for (int h = threadIdx.x / 32; h < pool.H; h += THREADS / 32) {
      NO_UNROLL
      for (int t = tokens.begin; t < tokens.end; t++) {
        visit(Token(x, b, t, h, pool.S), t, h, pool.map_of(tokens.bank, h));
        __syncwarp();
      }
    }
  }

  void claim_slots(int& claims, bool may_write) const {
    for_own_tokens([&](const Token& token, int t, int h, int* map) {
      UNROLL
      for (int i = 0; i < OWN_READS; i++) {
        prefetch_to_l2(map + max(token.reads[i], 0));
      }
      const bool writes = may_write && t < tokens.committed_end && !token.is_skipped;
      int found[OWN_WRITES];
      UNROLL
      for (int i = 0; i < OWN_WRITES; i++) {
        const bool tries = writes && token.writes[i] >= 0;
        found[i] = tries ? atomicCAS(map + token.writes[i], UNWRITTEN, CLAIMED) : 0;
      }
      UNROLL
      for (int i = 0; i < OWN_WRITES; i++) {
        if (token.entry(i) < x.W) {
          x.write_sources.at(b, t, h)[token.entry(i)] =
              found[i] == UNWRITTEN ? atomicAdd(&claims, 1) : NO_CLAIM;
        }
      }
    });
  }

  static int source_of(const int* map, int slot) {
    return slot < 0 ? Source::INITIAL : max(map[slot], Source::INITIAL);
  }

  void find_sources(bool is_served, const int* new_places) const {
    for_own_tokens([&](const Token& token, int t, int h, int* map) {
      int* write_sources = x.write_sources.at(b, t, h);
      int claims[OWN_WRITES];
      int sources[OWN_WRITES];
      UNROLL
      for (int i = 0; i < OWN_WRITES; i++) {
        claims[i] = token.entry(i) < x.W ? write_sources[token.entry(i)] : NO_CLAIM;
        sources[i] = source_of(map, token.writes[i]);
      }
      __syncwarp();
      UNROLL
      for (int i = 0; i < OWN_WRITES; i++) {
        if (claims[i] != NO_CLAIM) {
          const int place = is_served ? new_places[claims[i]] : UNWRITTEN;
          map[token.writes[i]] = place;
          sources[i] = Source::first_write(place);
        }
        if (token.entry(i) < x.W) {
          write_sources[token.entry(i)] = is_served ? sources[i] : Source::REFUSED;
        }
      }
      __syncwarp();
      UNROLL
      for (int i = 0; i < OWN_READS; i++) {
        if (token.entry(i) < x.R) {
          x.read_sources.at(b, t, h)[token.entry(i)] = source_of(map, token.reads[i]);
        }
      }
    });
  }
};

// `offsets` and `sequences` are absent unless the batch is ragged. `most_claims` is for all
// requests. One that is refused gets the status `refusal`.
KERNEL(THREADS)
place_decodes(Allocator pool, Entries x, Strided<const Config::Row, 1> rows,
              Strided<const Config::Offset, 1> offsets, const Sequence* sequences,
              Strided<const Config::Count, 1> commit, int T, i64 most_claims, int refusal) {
  __shared__ int claims;
  __shared__ bool is_served;
  __shared__ const int* new_places;
  claims = 0;
  pdl_wait_then_launch();
  const int number = blockIdx.x;
  const int free_before = *(volatile int*)pool.free_count;
  Sequence tokens = {PADDING};
  if (!offsets.data) {
    const i64 committed = commit.data ? commit(number) : T;
    tokens = {u64(committed) > T ? INVALID : bank_of_row(rows(number), pool.P, -1), 0, T,
              int(committed)};
  } else if (in_range(offsets(number), T) && offsets(number) < offsets(number + 1)) {
    tokens = sequences[offsets(number)];
  }
  if (tokens.bank < 0) {
    return;
  }
  const bool can_serve = pool.can_serve(tokens.bank);
  const Request request = {pool, x, offsets.data ? 0 : number, tokens};
  __syncthreads();

  request.claim_slots(claims, can_serve);
  __syncthreads();
  if (threadIdx.x == 0) {
    new_places = claims ? pool.try_to_take(claims, free_before, most_claims) : nullptr;
    is_served = can_serve && (!claims || new_places);
    if (can_serve) {
      pool.status[tokens.bank] = is_served ? READY : refusal;
    }
    if (new_places) {
      atomicAdd(pool.used + tokens.bank, claims);
    }
  }
  __syncthreads();
  request.find_sources(is_served, new_places);
}
