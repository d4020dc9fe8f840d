// Fills the rows of the tokens that no sweep takes: zeros for padding, and NaN for a bad request.
// A warp owns one token. Bound by the latency of reading its sequence.
//
// Macros: Value (the type).
#include "common/sequence.cuh"

// `out` is [B, T, H, D].
KERNEL(128)
fill_unowned(const Sequence* sequences, Strided<Value, 3> out, int B, int T, int H, int D) {
  const unsigned b = global_warp_id() / T;
  const unsigned t = global_warp_id() % T;
  const int bank = b < B ? sequences[global_warp_id()].bank : 0;
  for (int i = lane_id(); bank < 0 && i < H * D; i += 32) {
    out.at(b, t, i / D)[i % D] = from_float<Value>(output_without_bank(bank));
  }
}
