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

  // Returns what multiplies the row's sums.
  float finish_softmax(Accumulators& acc, const Work& work, const QueryRow& r, int half,
                       float value_scale, float& log_sum) const {
    auto& softmax = acc.softmax[half];
    softmax.sum += shfl_xor(softmax.sum, 1);
    softmax.sum += shfl_xor(softmax.sum, 2);
    if (sinks.data && work.split == 0) {
      const float sink = r.live ? to_float(sinks(r.head)) * LOG2_E : 0.f;
      value_scale *= softmax.raise_maximum(sink);
      softmax.add(sink);
    }
    const float sum = work.bad ? not_a_number() : softmax.sum;
    log_sum = (softmax.maximum + fast_log2(sum)) * LN_2;
    return sum == 0.f ? 0.f : value_scale * fast_reciprocal(sum);
  }

  // A short prompt spends a sixth of its time here, so the two rows' steps are left free to
  // overlap.
  void store(Accumulators& acc, const Work& work, float value_scale) const {
    const QueryRow rows[] = {row(work, 0), row(work, 1)};
    float scales[2], log_sums[2];
    UNROLL
    for (int half = 0; half < 2; half++) {
      scales[half] = finish_softmax(acc, work, rows[half], half, value_scale, log_sums[half]);
    }
    const auto store_in = [&](const auto& results, const Strided<float, 2>& lses, auto place_of) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const QueryRow& r = rows[half];
        float* own_lse = lses.at(place_of(r), r.head);
        auto* own = results.at(place_of(r), r.head);
        if (r.live && lane_id() % 4 == 0 && first_column() == 0) {
          *own_lse = log_sums[half];
        }
        store_own_columns(r.live ? own : nullptr, acc, half, scales[half]);
      }
    };
    if (work.splits == 1) {
      store_in(out, lse, [](const QueryRow& r) { return r.token; });
    } else {
      store_in(parts, part_lses, [&](const QueryRow& r) {
        return work.first_part + (r.token - work.token) * work.splits + work.split;
      });
    }
  }
};
