// The epilogue of decode.cu, which follows each stretch of a segment (stretches.cuh). It folds the
// stretch into the rows' totals, which wait in `totals` until the last one, and then normalises
// them. A whole query tile goes to `out`. One whose keys were split goes to `parts`, in float32,
// for merge.cu; with INVARIANT, each of its stretches goes there as it is, for merge_stretches.cu.
#pragma once
#include "attention/decode/mainloop.cuh"

constexpr int SUMS = OWN_V_BLOCKS * BLOCK_ROWS / 2;  // of a thread
constexpr bool TOTALS_IN_REGISTERS = Config::INVARIANT && SUMS <= 8;

struct Epilogue {
  SharedStorage& shared;
  const Heads& heads;
  const BlockPlace& place;
  int consumer;
  const Strided<const Config::Sink, 1>& sinks;
  const Strided<Config::Query, 2>& out;
  const Strided<float, 2>& lse;
  const Strided<float, 3>& parts;
  const Strided<float, 3>& part_softmaxes;  // a log-sum-exp, or with INVARIANT a StretchSoftmax
  Splits* token_splits;
  float* totals;   // [blocks, a thread's sums, consumer threads]
  RowTotal total;  // of the row that has this thread's number
  float few_totals[TOTALS_IN_REGISTERS ? SUMS : 1];

  static bool keeps_stretches_apart(const Segment& segment) {
    return Config::INVARIANT && segment.splits.count > 1;
  }

  // A thread reads back only what it stored itself.
  float& total_of(int block, int i) {
    if constexpr (TOTALS_IN_REGISTERS) {
      return few_totals[block * BLOCK_ROWS / 2 + i];
    }
    constexpr int THREADS = 128 * Config::CONSUMERS;
    return (totals + blockIdx.x * SUMS * THREADS +
            threadIdx.x)[(block * BLOCK_ROWS / 2 + i) * THREADS];
  }

  void share_row_sums(const Accumulators& acc) {
    RowExchange& exchange = shared.exchange[consumer];
    float sums[LANE_ROWS];
    UNROLL
    for (int i = 0; i < LANE_ROWS; i++) {
      sums[i] = acc.softmax[i].sum;
    }
    reduce_over_keys(exchange, sums, [](float a, float b) { return a + b; });
    UNROLL
    for (int i = 0; i < LANE_ROWS; i++) {
      if (threadIdx.x % 128 < 4) {
        exchange.maximum[lane_row(i)] = acc.softmax[i].maximum;
      }
    }
  }

  // One thread adds the stretch's softmax to its row's, and says where the row's columns go.
  Destination finish_row(const Segment& segment, const Stretch& stretch, int row, float value_scale,
                         float& normaliser) {
    const QueryRow r = query_row(segment, heads, place, consumer, row);
    normaliser = 1.f;
    if (!r.live) {
      return {};
    }
    if (Config::SPLIT_KV && segment.is_first && stretch.is_first && r.head == 0) {
      token_splits[r.token] = segment.splits;
    }
    const RowExchange& exchange = shared.exchange[consumer];
    const auto& sums = exchange.of_warp;
    const float sum = (sums[0][row] + sums[1][row]) + (sums[2][row] + sums[3][row]);
    const StretchSoftmax softmax = {exchange.maximum[row], segment.bad ? not_a_number() : sum,
                                    value_scale};
    if (keeps_stretches_apart(segment)) {
      const int part = segment.part + stretch_number(stretch.key_begin);
      *(StretchSoftmax*)part_softmaxes.at(part, r.token, r.head) = softmax;
      return {parts.at(part, r.token, r.head), {0.f, 1.f}};
    }

    if (stretch.is_first) {
      total = sinks.data && segment.is_first ? RowTotal(to_float(sinks(r.head))) : RowTotal();
    }
    const Fold fold = total.add(softmax);
    if (!stretch.is_last) {
      return {nullptr, fold};
    }
    normaliser = total.normaliser(value_scale);
    if (segment.splits.count > 1) {
      part_softmaxes(segment.part, r.token, r.head) = total.log_sum_exp();
      return {parts.at(segment.part, r.token, r.head), fold};
    }
    lse(r.token, r.head) = total.log_sum_exp();
    return {out.at(r.token, r.head), fold};
  }

  template <bool HAS_TOTAL>
  void fold_sums(Accumulators& acc) {
    UNROLL
    for (int i = 0; i < BLOCK_ROWS / 4; i++) {
      const Fold fold = shared.destinations[lane_row(i)].fold;
      UNROLL
      for (int j = 0; j < OWN_V_BLOCKS * 2; j++) {
        float& sum = acc.out[j / 2][register_of(i, j % 2)];
        sum = fold(HAS_TOTAL ? total_of(j / 2, register_of(i, j % 2)) : 0.f, sum);
      }
    }
  }

  void keep_totals(const Accumulators& acc) {
    UNROLL
    for (int block = 0; block < OWN_V_BLOCKS; block++) {
      UNROLL
      for (int i = 0; i < BLOCK_ROWS / 2; i++) {
        total_of(block, i) = acc.out[block][i];
      }
    }
  }

  // Stores this lane's columns of its row i.
  template <class T>
  void store_columns(T* row, const Accumulators& acc, int i, float normaliser) const {
    UNROLL
    for (int j = 0; j < OWN_V_BLOCKS * 2; j++) {
      const int block = j / 2 * Config::CONSUMERS + consumer;
      const int column = block * 64 + warp_in_warpgroup() * 16 + value_column(lane_id() / 4, j % 2);
      if (row && (j / 2 + 1 < OWN_V_BLOCKS || column < heads.value_size)) {
        row[column] = from_float<T>(acc.out[j / 2][register_of(i, j % 2)] * normaliser);
      }
    }
  }

  void store(Accumulators& acc, const Segment& segment, const Stretch& stretch, float value_scale) {
    const int thread = threadIdx.x % 128;
    const int own_row = consumer * Config::ROWS + thread;
    share_row_sums(acc);
    sync_warpgroups<Config::CONSUMERS>();
    if (thread < Config::ROWS) {
      shared.destinations[own_row] =
          finish_row(segment, stretch, thread, value_scale, shared.rescale_factors[own_row]);
    }
    sync_warpgroups<Config::CONSUMERS>();

    if (stretch.is_first || keeps_stretches_apart(segment)) {
      fold_sums<false>(acc);
    } else {
      fold_sums<true>(acc);
    }
    if (!stretch.is_last && !keeps_stretches_apart(segment)) {
      keep_totals(acc);
      return;
    }
    UNROLL
    for (int i = 0; i < BLOCK_ROWS / 4; i++) {
      void* row = shared.destinations[lane_row(i)].row;
      if (segment.splits.count == 1) {
        store_columns((Config::Query*)row, acc, i, shared.rescale_factors[lane_row(i)]);
      } else {
        store_columns((float*)row, acc, i, shared.rescale_factors[lane_row(i)]);
      }
    }
  }
};
