// The epilogue of decode.cu: it normalises a segment's rows and stores them. A whole query tile
// goes to `out`. One whose keys were split goes to `parts`, in float32, for merge.cu.
//
// Macros: those of block.cuh.
#pragma once
#include "attention/mainloop.cuh"

struct Epilogue {
  SharedStorage& shared;
  const Heads& heads;
  const BlockPlace& place;
  int consumer;
  const Strided<const Sink, 1>& sinks;
  const Strided<Query, 2>& out;
  const Strided<float, 2>& lse;
  const Strided<float, 3>& parts;
  const Strided<float, 3>& part_lses;
  Splits* token_splits;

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

  // One thread adds the row's sink, stores its log-sum-exp, and says where its columns go.
  Destination finish_row(const Segment& segment, int row, float value_scale) {
    const QueryRow r(segment, heads, place, consumer, row);
    if (!r.live) {
      return {};
    }
    const bool is_whole = segment.splits.count == 1;
    const bool is_first_part = is_whole || segment.splits.first == place.worker;

    const RowExchange& exchange = shared.exchange[consumer];
    const auto& sums = exchange.of_warp;
    const float key_sum = (sums[0][row] + sums[1][row]) + (sums[2][row] + sums[3][row]);
    const float sink =
        sinks.data && is_first_part ? to_float(sinks(r.head)) * LOG2_E : minus_infinity();
    const float maximum = fmaxf(exchange.maximum[row], sink);
    const float factor = fast_exp2(exchange.maximum[row] - maximum);
    const float sum = segment.bad ? not_a_number() : key_sum * factor + fast_exp2(sink - maximum);

    Destination destination;
    destination.scale = sum == 0.f ? 0.f : value_scale * factor / sum;
    destination.row =
        is_whole ? (void*)out.at(r.token, r.head) : parts.at(place.worker, r.token, r.head);
    float& row_lse = is_whole ? lse(r.token, r.head) : part_lses(place.worker, r.token, r.head);
    row_lse = (maximum + log2f(sum)) * LN_2;
    if (SPLIT_KV && is_first_part && r.head == 0) {
      token_splits[r.token] = segment.splits;
    }
    return destination;
  }

  // Stores this lane's columns of its row i.
  template <class T>
  void store_columns(T* row, const Accumulators& acc, int i, float scale) const {
    UNROLL
    for (int j = 0; j < OWN_V_BLOCKS * 2; j++) {
      const int block = j / 2 * CONSUMERS + consumer;
      const int column = block * 64 + warp_in_warpgroup() * 16 + value_column(lane_id() / 4, j % 2);
      if (row && (j / 2 + 1 < OWN_V_BLOCKS || column < heads.value_size)) {
        row[column] = from_float<T>(acc.out[j / 2][register_of(i, j % 2)] * scale);
      }
    }
  }

  void store(const Accumulators& acc, const Segment& segment, float value_scale) {
    const int thread = threadIdx.x % 128;
    share_row_sums(acc);
    sync_warpgroups<CONSUMERS>();
    if (thread < ROWS) {
      shared.destinations[consumer * ROWS + thread] = finish_row(segment, thread, value_scale);
    }
    sync_warpgroups<CONSUMERS>();
    UNROLL
    for (int i = 0; i < BLOCK_ROWS / 4; i++) {
      const Destination to = shared.destinations[lane_row(i)];
      if (segment.splits.count == 1) {
        store_columns((Query*)to.row, acc, i, to.scale);
      } else {
        store_columns((float*)to.row, acc, i, to.scale);
      }
    }
  }
};
