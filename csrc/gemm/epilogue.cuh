// The two ways in which a tile's accumulators reach the output, both through shared memory.
// In both, `phase` counts the tiles stored before, modulo 2.
#pragma once
#include "common/pipeline.cuh"
#include "common/ptx_tma.cuh"
#include "gemm/swiglu_epilogue.cuh"

// For tiles of many tokens. A consumer lays out its rows and goes on to its next tile, while a
// store warp hands them to TMA.
struct TmaEpilogue {
  // Rows go a few at a time: all at once, they would hold up TMA's loads for longer than the
  // pipeline lasts. A tile with few k-blocks has less time, and the last has no loads behind it.
  static constexpr int ROWS_AT_ONCE = 8;
  static constexpr int SHALLOW_K_BLOCKS = 8;
  static constexpr int PITCH = COLUMNS + 8;  // against bank conflicts

  struct Mailbox {
    Tile tile;
    Mbarrier written;
    Mbarrier read;
  };
  alignas(16) Config::Out staged[ROWS][PITCH];
  Mailbox mailboxes[CONSUMERS];  // one for each 64 rows

  // Calls visit(mailbox) for each 64 rows in which this consumer has a part.
  template <class Visit>
  void for_own_mailboxes(Visit visit) {
    visit(mailboxes[threadIdx.x / 128]);
    if constexpr (SPLIT_COLUMNS) {
      visit(mailboxes[1 - threadIdx.x / 128]);
    }
  }

  void wait_until_read(int phase) {
    for_own_mailboxes([&](Mailbox& mailbox) { mailbox.read.wait(phase ^ 1); });
  }

  void init() {
    for (Mailbox& mailbox : mailboxes) {
      mailbox.written.init(/*warps*/ SPLIT_COLUMNS ? 8 : 4);
      mailbox.read.init(1);
    }
  }

  void store(const Accumulators& acc, const Tile& tile, const Strided<Config::Out, 2>&, int,
             int phase) {
    wait_until_read(phase);
    UNROLL
    for (int j = 0; j < COLUMNS / 8; j += 2) {
      unsigned pairs[4];
      UNROLL
      for (int i = 0; i < 4; i++) {
        const float* x = acc[j + i / 2][i % 2];
        if constexpr (sizeof(Config::Out) == 4) {
          *(float2*)&staged[lane_row(i % 2, j)][lane_column(j + i / 2)] = {x[0], x[1]};
        }
        pairs[i] = pack<Config::Out>(x[0], x[1]);
      }
      if constexpr (sizeof(Config::Out) == 2) {
        stmatrix<false>(&staged[warp_row(j) + lane_id() % 16][warp_column(j) + lane_id() / 16 * 8],
                        pairs);
      }
    }
    post(tile);
  }

  // `end` tells the store warp that no tile is left.
  void finish(const Tile& end, int phase) {
    wait_until_read(phase);
    post(end);
  }

  void post(const Tile& tile) {
    if (threadIdx.x % 128 == 0) {
      mailboxes[threadIdx.x / 128].tile = tile;
    }
    __syncwarp();
    if (lane_id() == 0) {
      for_own_mailboxes([](Mailbox& mailbox) { mailbox.written.arrive(); });
    }
  }

  // The shuffles let the compiler keep TMA's operands in uniform registers.
  void run_store_warp(int consumer, const Strided<Config::Out, 2>& out, int N) {
    Mailbox& mailbox = mailboxes[consumer];
    for (int phase = 0;; phase ^= 1) {
      mailbox.written.wait(phase);
      if (shfl(mailbox.tile.k_blocks, 0) < 0) {
        break;
      }
      const Tile tile = mailbox.tile;
      const int first = tile.token + consumer * 64;
      const int rows = shfl(min(64, tile.token_end - first), 0);
      const int bytes = shfl(min(COLUMNS, N - tile.weight), 0) * sizeof(Config::Out);
      const int paced = tile.k_blocks < SHALLOW_K_BLOCKS ? 2 * ROWS_AT_ONCE : ROWS_AT_ONCE;
      const int at_once = shfl(tile.is_last ? 64 : paced, 0);
      Config::Out* to = shfl(out.at(tile.out_batch(), first) + tile.weight, 0);
      fence_async_proxy();
      if (elect_one()) {
        NO_UNROLL
        for (int top = 0; top < rows; top += at_once) {
          const Config::Out* from = staged[consumer * 64 + top];
          UNROLL_BY(4)
          for (int left = min(at_once, rows - top); left; left--) {
            tma_store<Config::ACCUMULATE>(to, from, bytes);
            to += out.strides[1];
            from += PITCH;
          }
          tma_store_wait();
        }
        mailbox.read.arrive();
      }
      __syncwarp();
    }
  }
};

// For split-K and for SWAP_AB. Each block lays out its float32 accumulators by token. It then adds
// up a share of all the cluster's tiles, in the order of K, through distributed shared memory.
struct ReducingEpilogue {
  static constexpr int THREADS =
      128 * CONSUMERS * Config::SPLIT_K;  // of the cluster, four weights each
  static constexpr int ROUNDS = ceil_div(Config::BLOCK_M * Config::BLOCK_N / 4, THREADS);

  alignas(16) float staged[Config::BLOCK_M]
                          [Config::BLOCK_N +
                           (Config::SWAP_AB ? 4 : 8)];  // padded against bank conflicts
  Mbarrier written;
  Mbarrier read;

  void init() {
    written.init(THREADS / 32);
    read.init(THREADS / 32);
  }

  static void arrive_in_every_block(Mbarrier& barrier) {
    __syncwarp();
    if (lane_id() < Config::SPLIT_K) {
      cluster_arrive(barrier, lane_id());
    }
  }

  // The four weights of one token that this thread adds up in a round.
  static unsigned vector_of(int round) {
    return round * THREADS + blockIdx.x % Config::SPLIT_K * 128 * CONSUMERS + threadIdx.x;
  }
  static unsigned token_of(int round) { return vector_of(round) / (Config::BLOCK_N / 4); }
  static unsigned weight_of(int round) { return vector_of(round) % (Config::BLOCK_N / 4) * 4; }

  static bool is_live(int round, const Tile& tile, int N) {
    return int(token_of(round)) < min(Config::BLOCK_M, tile.token_end - tile.token) &&
           tile.weight + weight_of(round) < N;
  }

  void stage(const Accumulators& acc) {
    UNROLL
    for (int j = 0; j < COLUMNS / 8; j++) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const float* x = acc[j][half];
        if constexpr (Config::SWAP_AB) {
          staged[lane_column(j)][lane_row(half)] = x[0];
          staged[lane_column(j) + 1][lane_row(half)] = x[1];
        } else {
          *(float2*)&staged[lane_row(half)][lane_column(j)] = {x[0], x[1]};
        }
      }
    }
  }

  void reduce(const Tile& tile, const Strided<Config::Out, 2>& out, int N) {
    float parts[ROUNDS][Config::SPLIT_K][4] = {};
    UNROLL
    for (int round = 0; round < ROUNDS; round++) {
      UNROLL
      for (int rank = 0; rank < Config::SPLIT_K; rank++) {
        if (is_live(round, tile, N)) {
          cluster_load(parts[round][rank], &staged[token_of(round)][weight_of(round)], rank);
        }
      }
    }
    UNROLL
    for (int round = 0; round < ROUNDS; round++) {
      if (is_live(round, tile, N)) {
        Config::Out* to =
            out.at(tile.out_batch(), tile.token + token_of(round)) + tile.weight + weight_of(round);
        Vec<Config::Out, 4> before;
        if constexpr (Config::ACCUMULATE) {
          before.load_streaming(to);
        }
        float* sum = parts[round][0];
        UNROLL
        for (int c = 0; c < 4; c++) {
          UNROLL
          for (int rank = 1; rank < Config::SPLIT_K; rank++) {
            sum[c] += parts[round][rank][c];
          }
          if constexpr (Config::ACCUMULATE) {
            sum[c] += before[c];
          }
        }
        Vec<Config::Out, 4>::store(to, sum);
      }
    }
  }

  void store(const Accumulators& acc, const Tile& tile, const Strided<Config::Out, 2>& out, int N,
             int phase) {
    read.wait(phase ^ 1);
    stage(acc);
    if constexpr (Config::SPLIT_K > 1) {
      cluster_release_fence();
    }
    arrive_in_every_block(written);
    written.wait(phase);
    if constexpr (Config::SPLIT_K > 1) {
      cluster_acquire_fence();
    }
    reduce(tile, out, N);
    arrive_in_every_block(read);
  }

  // A block's shared memory ends with it, so it waits until the others have read that.
  void finish(const Tile&, int phase) { read.wait(phase ^ 1); }

  void run_store_warp(int, const Strided<Config::Out, 2>&, int) {}
};

using PlainEpilogue =
    Conditional<Config::SWAP_AB || (Config::SPLIT_K > 1), ReducingEpilogue, TmaEpilogue>;
using Epilogue = Conditional<Config::GATED, SwigluEpilogue, PlainEpilogue>;
