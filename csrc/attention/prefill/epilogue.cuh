// The epilogue of prefill.cu: it normalises a work item's rows, and stores them from registers. A
// whole query tile goes to `out`. One whose keys were split goes to `parts`, in float32, for
// merge.cu.
#pragma once
#include "attention/heads.cuh"
#include "attention/prefill/paged_block.cuh"
#include "common/store_rows.cuh"

struct Epilogue {
  const Heads& heads;
  int consumer;
  const Strided<const Config::Sink, 1>& sinks;
  const Strided<Config::Query, 2>& out;
  const Strided<float, 2>& lse;
  const Strided<float, 2>& parts;
  const Strided<float, 2>& part_lses;

  int first_column() const { return first_value_block(consumer) * 64; }

  QueryRow row(const Work& work, int half) const {
    const unsigned in_tile = (Config::MLA ? 0 : consumer * 64) + lane_row(half);
    return {heads, work.kv_head, work.first_head, work.token, work.tokens, in_tile};
  }

  // `to` is null unless it is live.
  template <class T>
  void store_own_columns(T* to, const Accumulators& acc, int half, float scale) const {
    const int size = Config::WHOLE_BLOCKS ? OWN_V_BLOCKS * 64 : heads.value_size - first_column();
    store_row(to ? to + first_column() : nullptr, acc.out, half, scale, size);
  }

  void store(Accumulators& acc, const Work& work, float value_scale) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const QueryRow r = row(work, half);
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
        store_own_columns(r.live ? out.at(r.token, r.head) : nullptr, acc, half, scale);
      } else if (r.live) {
        store_own_columns(parts.at(part, r.head), acc, half, scale);
      }
      if (r.live && lane_id() % 4 == 0 && first_column() == 0) {
        float& row_lse = work.splits == 1 ? lse(r.token, r.head) : part_lses(part, r.head);
        row_lse = (softmax.maximum + fast_log2(sum)) * LN_2;
      }
    }
  }
};
