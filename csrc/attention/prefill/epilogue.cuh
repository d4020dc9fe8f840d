// The epilogue of prefill.cu: it normalises a work item's rows, and stores them from registers. A
// whole query tile goes to `out`. One whose keys were split goes to `parts`, in float32, for
// merge.cu.
//
// Macros: those of block.cuh; Sink (its type).
#pragma once
#include "attention/heads.cuh"
#include "attention/prefill/block.cuh"
#include "common/tensor.cuh"

// Word j of lane c becomes word c of lane j, among the four lanes that share a row.
inline void transpose_in_quad(unsigned (&words)[4]) {
  UNROLL
  for (int step = 1; step < 4; step *= 2) {
    const bool upper = lane_id() & step;
    UNROLL
    for (int j = 0; j < 4; j++) {
      if (!(j & step)) {
        const unsigned received = shfl_xor(upper ? words[j] : words[j + step], step);
        words[j] = upper ? received : words[j];
        words[j + step] = upper ? words[j + step] : received;
      }
    }
  }
}

struct Epilogue {
  const Heads& heads;
  int consumer;
  const Strided<const Sink, 1>& sinks;
  const Strided<Query, 2>& out;
  const Strided<float, 2>& lse;
  const Strided<float, 2>& parts;
  const Strided<float, 2>& part_lses;

  int first_column() const { return first_value_block(consumer) * 64; }

  bool has_column(int column) const { return WHOLE_BLOCKS || column < heads.value_size; }

  // 16 bytes a lane. `row` is null unless it is live.
  void store_rounded(Query* row, const Accumulators& acc, int half, float scale) const {
    UNROLL
    for (int first = 0; first < OWN_V_BLOCKS * 64; first += 32) {
      unsigned words[4];
      UNROLL
      for (int j = 0; j < 4; j++) {
        const float* pair = acc.out + first / 2 + j * 4 + half * 2;
        words[j] = pack<Query>(pair[0] * scale, pair[1] * scale);
      }
      transpose_in_quad(words);
      const int column = first_column() + first + lane_id() % 4 * 8;
      if (row && has_column(column)) {
        store_words<16>(row + column, words);
      }
    }
  }

  void store_part(float* row, const Accumulators& acc, int half, float scale) const {
    UNROLL
    for (int first = 0; first < OWN_V_BLOCKS * 64; first += 8) {
      const float* pair = acc.out + first / 2 + half * 2;
      const float scaled[2] = {pair[0] * scale, pair[1] * scale};
      const int column = first_column() + first + lane_id() % 4 * 2;
      if (has_column(column)) {
        Vec<float, 2>::store(row + column, scaled);
      }
    }
  }

  void store(Accumulators& acc, const Work& work, float value_scale) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const QueryRow r(heads, work.kv_head, work.first_head, work.token, work.tokens,
                       (MLA ? 0 : consumer * 64) + lane_row(half));
      auto& softmax = acc.softmax[half];
      softmax.sum += shfl_xor(softmax.sum, 1);
      softmax.sum += shfl_xor(softmax.sum, 2);
      float scale = value_scale;
      if (sinks.data && work.split == 0 && r.live) {
        const float sink = to_float(sinks(r.head)) * LOG2_E;
        scale *= softmax.raise_maximum(sink);
        softmax.add(sink);
      }
      const float sum = work.bad ? not_a_number() : softmax.sum;
      scale = sum == 0.f ? 0.f : scale / sum;

      const int part = work.first_part + (r.token - work.token) * work.splits + work.split;
      if (work.splits == 1) {
        store_rounded(r.live ? out.at(r.token, r.head) : nullptr, acc, half, scale);
      } else if (r.live) {
        store_part(parts.at(part, r.head), acc, half, scale);
      }
      if (r.live && lane_id() % 4 == 0 && first_column() == 0) {
        float& row_lse = work.splits == 1 ? lse(r.token, r.head) : part_lses(part, r.head);
        row_lse = (softmax.maximum + fast_log2(sum)) * LN_2;
      }
    }
  }
};
