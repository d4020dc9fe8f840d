// Paged attention. Each block works through its team's segments (schedule.cuh) for one KV head.
// One warpgroup copies tiles of K and V into a ring, running ahead across requests. Each of the
// GROUPS others finds the probabilities of ROWS query rows, a row being one head of one token, and
// then sums a share of the columns of V for the rows of all.
// Bound by GPU memory; past about 64 rows, by the tensor cores' reads of shared memory.
//
// Macros: those of schedule.cuh and products.cuh; Page, Sink; GROUPS; STAGES; SHARED_BYTES; BLOCKS
// (for each SM); K_BLOCKS, V_BLOCKS (head sizes in 64s); LATENT (V is the start of K); COPY (bytes).
#include "attention/products.cuh"
#include "attention/schedule.cuh"

constexpr int K_PANELS = (K_BLOCKS * sizeof(Cache) + 1) / 2, V_PANELS = (V_BLOCKS * sizeof(Cache) + 1) / 2;
constexpr int ALL_ROWS = ROWS * GROUPS, OWN_BLOCKS = (V_BLOCKS - 1) / GROUPS + 1;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
// A row's reference score moves only when a score passes it by this many powers of two, so that
// most tiles need no maximum across threads.
constexpr float SLACK = 4.f;

struct Heads { int kv, group, per_block, key_size, value_size, pages; };
struct alignas(16) Destination { void* row; float scale; };

struct Shared {
  Panel<KEYS> tiles[STAGES][at_least(K_PANELS, V_PANELS)];
  Panel<ROWS> q[GROUPS][K_BLOCKS];
  Panel<ALL_ROWS> p;
  Destination destinations[ALL_ROWS];
  float exchange[GROUPS][5][ROWS], shrinks[ALL_ROWS];
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "attention/tiles.py reckons this size");

// Read in place of the keys of a page that does not exist: all bits set is NaN in every type.
struct alignas(16) Poison {
  unsigned words[K_PANELS * 32];
  constexpr Poison() : words() {
    for (unsigned& word : words) word = ~0u;
  }
};
__device__ const Poison POISON;

// Eight threads copy `bytes` of a row across the panels, and fill the rest with zeros.
template <int PANELS, int STEP, int HEIGHT> void copy_row(Panel<HEIGHT>* to, int row, const void* from, int bytes) {
  UNROLL for (int panel = 0; panel < PANELS; panel++) UNROLL for (int part = 0; part < 128; part += 8 * STEP) {
    const int at = part + threadIdx.x % 8 * STEP;
    copy_async<STEP>(to[panel].at(row, at), (const char*)from + at + panel * 128, at + panel * 128 < bytes);
  }
}

// Reduces x[i] over the keys of a warp, for each row that a lane holds, into `line`.
template <class Join> void across_keys(float* line, float* x, Join join) {
  UNROLL for (int i = 0; i < ROWS / 4; i++) {
    UNROLL for (int step = 4; step < 32; step *= 2) x[i] = join(x[i], from_xor(x[i], step));
    if (lane_index() < 4) line[i / 2 * 8 + lane_index() * 2 + i % 2] = x[i];
  }
}

KERNEL(128 * (GROUPS + 1), BLOCKS)
attend(Strided<const Query, 2> q, Strided<const Cache, 3> k_cache, Strided<const Cache, 3> v_cache,
       Strided<const Page, 2> table, Strided<const Length, 1> lengths, Strided<const PageOffset, 1> page_offsets,
       Strided<const QueryOffset, 1> query_offsets, Strided<const Sink, 1> sinks, Strided<const float, 2> k_scale,
       Strided<const float, 2> v_scale, Strided<Query, 2> out, Strided<float, 2> lse, Strided<float, 3> parts,
       Strided<float, 3> part_lses, Route* routes, Options options, Heads heads, float scale, float softcap) {
  Shared& shared = *(Shared*)aligned_shared;
  if (threadIdx.x == 0) shared.ring.init(128, 4 * GROUPS);
  __syncthreads();
  const int blocks_per_head = (heads.group - 1) / heads.per_block + 1, members = heads.kv * blocks_per_head;
  const int team = blockIdx.x / members, h = blockIdx.x % members / blocks_per_head;
  const int head_offset = blockIdx.x % blocks_per_head * heads.per_block;
  const int group = warpgroup_index(), thread = threadIdx.x % 128;
  Cursor<STAGES> cursor = {shared.ring};
  Schedule schedule = {options, lengths, page_offsets, query_offsets};
  let_next_kernel_start(), wait_for_previous_kernel();
  schedule.start(team);

  if (group == GROUPS) {
    if constexpr (WGMMA && GROUPS == 2) lower_registers<72>();
    schedule.for_each_segment([&](const Segment& segment) {
      // Each thread serves four keys of a tile, and looks their pages up one tile ahead.
      Page pages[4];
      const auto wanted = [&](int key) { return key >= segment.key_begin && key < segment.key_end; };
      const auto look_up = [&](int first) {
        UNROLL for (int i = 0; i < 4; i++) {
          const unsigned key = first + i * 16 + thread / 8;
          pages[i] = wanted(key) ? table(segment.request, segment.table_start + key / options.page_size) : 0;
        }
      };
      look_up(segment.key_begin / KEYS * KEYS);
      for (int first = segment.key_begin / KEYS * KEYS; first < segment.key_end; first += KEYS) {
        const void *keys[4], *values[4];
        int key_bytes[4], value_bytes[4];
        UNROLL for (int i = 0; i < 4; i++) {
          const unsigned key = first + i * 16 + thread / 8, offset = key % options.page_size;
          const bool exists = u64(pages[i]) < heads.pages;
          const unsigned page = exists ? pages[i] : 0;
          keys[i] = exists ? (const void*)k_cache.at(page, offset, h) : &POISON,
              values[i] = v_cache.at(page, offset, h);
          key_bytes[i] = wanted(key) ? heads.key_size * sizeof(Cache) : 0;
          value_bytes[i] = wanted(key) && exists ? heads.value_size * sizeof(Cache) : 0;
        }
        look_up(first + KEYS);
        cursor.wait_until_empty();
        UNROLL for (int i = 0; i < 4; i++)
          copy_row<K_PANELS, COPY>(shared.tiles[cursor.stage], i * 16 + thread / 8, keys[i], key_bytes[i]);
        cursor.full().arrive_after_own_copies(), cursor.advance();
        if (LATENT) continue;
        cursor.wait_until_empty();
        UNROLL for (int i = 0; i < 4; i++)
          copy_row<V_PANELS, COPY>(shared.tiles[cursor.stage], i * 16 + thread / 8, values[i], value_bytes[i]);
        cursor.full().arrive_after_own_copies(), cursor.advance();
      }
    });
    wait_for_own_copies();
  } else {
    if constexpr (WGMMA && GROUPS == 2) raise_registers<216>();
    // Of the scores, a lane holds two keys for each of ROWS / 4 rows.
    const int warp = thread / 32, g = lane_index() / 4, own_row = lane_index() % 4 * 2;
    const auto row_of = [&](int i) { return i / 2 * 8 + own_row + i % 2; };
    const auto score_of = [](int i, int half) { return i / 2 * 4 + half * 2 + i % 2; };
    auto& exchange = shared.exchange[group];

    schedule.for_each_segment([&](const Segment& segment) {
      struct Row { int token, head; bool live; };
      const auto locate = [&](int row) {
        const unsigned r = group * ROWS + row, token = r / heads.per_block, head = head_offset + r % heads.per_block;
        return Row{int(segment.token + token), int(h * heads.group + head),
            token < segment.tokens && head < heads.group};
      };
      const bool any_keys = segment.key_begin < segment.key_end;
      float score_scale = scale, value_scale = 1.f;
      if (any_keys) {
        for (int row = thread / 8; row < ROWS; row += 16) {
          const Row r = locate(row);
          copy_row<K_BLOCKS, 16>(shared.q[group], row, q.at(r.live ? r.token : 0, r.live ? r.head : 0),
              r.live ? heads.key_size * 2 : 0);
        }
        if (k_scale.data) score_scale *= k_scale(segment.request, h);
        if (v_scale.data) value_scale = v_scale(segment.request, h);
        wait_for_own_copies(), publish(), sync_warpgroups<GROUPS>();
      }
      score_scale = softcap > 0.f ? score_scale / softcap : score_scale * LOG2_E;

      float sums[OWN_BLOCKS][ALL_ROWS / 2] = {}, totals[ROWS / 4] = {}, references[ROWS / 4];
      UNROLL for (int i = 0; i < ROWS / 4; i++) references[i] = LOWEST;
      for (int first = segment.key_begin / KEYS * KEYS; first < segment.key_end; first += KEYS) {
        float scores[ROWS / 2] = {};
        cursor.wait_until_full(), publish();
        complete(scores, [&] {
          UNROLL for (int j = 0; j < K_BLOCKS; j++)
            // A is the keys, and B the queries.
            multiply<Query, false>(scores, shared.tiles[cursor.stage], j, shared.q[group]);
        });
        if (!LATENT) cursor.release();

        // Scale to powers of two, and mask. The rows that see a key are one run of rows.
        UNROLL for (int i = 0; i < ROWS / 2; i++) scores[i] = __fmul_rn(scores[i], score_scale);
        if (softcap > 0.f) {
          UNROLL for (int i = 0; i < ROWS / 2; i++) scores[i] = __fmul_rn(tanhf(scores[i]), softcap * LOG2_E);
        }
        const bool all_seen =
            first + KEYS <= min(segment.key_end, options.causal ? segment.position + 1 : segment.key_end) &&
                              first >= schedule.first_visible(segment.position + segment.tokens - 1);
        if (!all_seen) UNROLL for (int half = 0; half < 2; half++) {
          const int key = first + warp * 16 + half * 8 + g, ahead = key - segment.position;
          const int low = options.causal ? max(ahead, 0) : 0;
          const int high = options.window < 0 ? segment.tokens : min(ahead + options.window + 1, segment.tokens);
          const unsigned seen = key < segment.key_end && high > low ? (high - low) * heads.per_block : 0;
          const unsigned offset = group * ROWS - unsigned(low) * heads.per_block;
          UNROLL for (int i = 0; i < ROWS / 4; i++) if (offset + row_of(i) >= seen)
            scores[score_of(i, half)] = minus_infinity();
        }
        float peaks[ROWS / 4];
        bool passed = false;
        UNROLL for (int i = 0; i < ROWS / 4; i++) {
          peaks[i] = fmaxf(scores[score_of(i, 0)], scores[score_of(i, 1)]);
          passed |= peaks[i] > references[i] + SLACK;
        }

        // This barrier also tells that every warp is done with the last tile's probabilities.
        const bool moved = any_in_warpgroups<GROUPS>(passed);
        if (moved) {
          across_keys(exchange[warp], peaks, [](float a, float b) { return fmaxf(a, b); });
          sync_warpgroups<GROUPS>();
          UNROLL for (int i = 0; i < ROWS / 4; i++) {
            UNROLL for (int w = 0; w < 4; w++) peaks[i] = fmaxf(peaks[i], exchange[w][row_of(i)]);
            const float reference = peaks[i] > references[i] + SLACK ? peaks[i] : references[i];
            const float shrink = fast_exp2(references[i] - reference);
            references[i] = reference, totals[i] *= shrink;
            if (thread < 4) shared.shrinks[group * ROWS + row_of(i)] = shrink;
          }
        }
        UNROLL for (int i = 0; i < ROWS / 4; i++) UNROLL for (int half = 0; half < 2; half++) {
          const float p = fast_exp2(scores[score_of(i, half)] - references[i]);
          totals[i] += p;
          *(Probability*)shared.p.at(group * ROWS + row_of(i), (warp * 16 + half * 8 + g) * 2) =
              from_float<Probability>(p);
        }
        if (!LATENT) cursor.wait_until_full();
        publish(), sync_warpgroups<GROUPS>();
        if (moved) UNROLL for (int i = 0; i < ALL_ROWS / 4; i++) UNROLL for (int j = 0; j < OWN_BLOCKS * 2; j++)
          sums[j / 2][score_of(i, j % 2)] *= shared.shrinks[row_of(i)];
        complete(sums, [&] {
          UNROLL for (int j = 0; j < OWN_BLOCKS; j++)
            // A is the values, and B the probabilities, which the softmax stored to shared memory.
            multiply<Probability, true>(sums[j], shared.tiles[cursor.stage],
                V_BLOCKS % GROUPS ? min(j * GROUPS + group, V_BLOCKS - 1) : j * GROUPS + group, &shared.p);
        });
        cursor.release();
      }

      // One thread finishes each row: a whole item goes to `out`, and a part of one to `parts`.
      const bool whole = segment.route.count == 1, leads = whole || segment.route.first == team;
      across_keys(exchange[warp], totals, [](float a, float b) { return a + b; });
      UNROLL for (int i = 0; i < ROWS / 4; i++) if (thread < 4) exchange[4][row_of(i)] = references[i];
      sync_warpgroups<GROUPS>();
      if (thread < ROWS) {
        Destination destination = {};
        if (const Row r = locate(thread); r.live) {
          const float total = (exchange[0][thread] + exchange[1][thread]) + (exchange[2][thread] + exchange[3][thread]);
          const float sink = sinks.data && leads ? to_float(sinks(r.head)) * LOG2_E : minus_infinity();
          const float reference = fmaxf(exchange[4][thread], sink), shrink = fast_exp2(exchange[4][thread] - reference);
          const float all = segment.bad ? not_a_number() : total * shrink + fast_exp2(sink - reference);
          destination.scale = all == 0.f ? 0.f : value_scale * shrink / all;
          destination.row = whole ? (void*)out.at(r.token, r.head) : parts.at(team, r.token, r.head);
          (whole ? lse(r.token, r.head) : part_lses(team, r.token, r.head)) = (reference + log2f(all)) * LN_2;
          if (!WHOLE && leads && r.head == 0) routes[r.token] = segment.route;
        }
        shared.destinations[group * ROWS + thread] = destination;
      }
      sync_warpgroups<GROUPS>();
      UNROLL for (int i = 0; i < ALL_ROWS / 4; i++) {
        const Destination to = shared.destinations[row_of(i)];
        const auto store = [&](auto* row) {
          UNROLL for (int j = 0; j < OWN_BLOCKS * 2; j++) {
            const int column = (j / 2 * GROUPS + group) * 64 + warp * 16 + value_column(g, j % 2);
            if (row && (j / 2 + 1 < OWN_BLOCKS || column < heads.value_size))
              assign(row[column], sums[j / 2][score_of(i, j % 2)] * to.scale);
          }
        };
        if (whole) store((Query*)to.row);
        else store((float*)to.row);
      }
    });
  }
}
