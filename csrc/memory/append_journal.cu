// Stores each token's writes in its place in a paged journal. pools/journal.py has the record.
// A block owns one head of one token. Bound by latency when decoding, and otherwise by GPU memory.
//
// Macros: WriteSlot, Key, Value, Beta, Gate, Slot (input types).
#include "common/sequence.cuh"

constexpr int THREADS = 256;

// The `to_` tensors are the record's fields, each [pages, page_size, H, .]. A token has G decays.
KERNEL(THREADS)
append_journal(Strided<int, 3> to_k_idx, Strided<float, 3> to_k, Strided<Value, 3> to_v,
               Strided<float, 3> to_beta, Strided<float, 3> to_g, Strided<const Slot, 1> slots,
               Strided<const WriteSlot, 4> k_idx, Strided<const Key, 4> k,
               Strided<const Value, 4> v, Strided<const Beta, 3> beta, Strided<const Gate, 4> g,
               int T, int H, int D, int W, int G, int page_size, i64 capacity) {
  const unsigned h = blockIdx.x % H;
  const unsigned token = blockIdx.x / H;
  const unsigned b = token / T;
  const unsigned t = token % T;
  pdl_wait_then_launch();
  const i64 slot = slots(token);
  if (!in_range(slot, capacity)) {
    return;
  }
  const i64 page = slot / page_size;
  const int offset = slot % page_size;

  const int w = threadIdx.x;
  if (w < W) {
    // One that does not fit stays out of range.
    const i64 written = k_idx(b, t, h, w);
    to_k_idx.at(page, offset, h)[w] = written == int(written) ? written : -1;
    to_k.at(page, offset, h)[w] = to_float(k(b, t, h, w));
  }
  if (w < G) {
    to_g.at(page, offset, h)[w] = to_float(g(b, t, h, w));
  }
  if (w == 0) {
    to_beta(page, offset, h) = to_float(beta(b, t, h));
  }
  UNROLL_BY(4)
  for (int column = threadIdx.x; column < D; column += THREADS) {
    to_v.at(page, offset, h)[column] = v(b, t, h, column);
  }
}
