// The sweeps read rows of one type. This converts the slots of the initial bank that some entries
// name to the heap's type, and leaves the rest of `converted [H, S, D]` as it is.
// A block owns `batch` entries. Bound by L2.
#include "common/numeric.cuh"

struct Config {
  using Bank = PLANNED;                // of `converted`
  using Initial = PLANNED;             // of the initial bank
  using Slot = PLANNED;                // of `slots`
  static constexpr int VEC = PLANNED;  // values that move at once
};

#include "memory/compact/moves.cuh"

constexpr int THREADS = 256;

// `slots` is [B, T, H, width], with `entries` in all.
KERNEL(THREADS)
convert_initial(Strided<Config::Bank, 2> converted, Strided<const Config::Initial, 2> initial,
                Strided<const Config::Slot, 4> slots, int T, int H, int width, int S, int D,
                int entries, int batch) {
  __shared__ Move<Config::Initial, Config::Bank> moves[THREADS];
  const unsigned entry = blockIdx.x * batch + threadIdx.x;
  moves[threadIdx.x] = {};
  if (threadIdx.x < batch && entry < entries) {
    const unsigned h = entry / width % H;
    const unsigned token = entry / width / H;
    const i64 slot = slots(token / T, token % T, h, entry % width);
    if (in_range(slot, S)) {
      moves[threadIdx.x] = {initial.at(h, slot), converted.at(h, slot)};
    }
  }
  __syncthreads();
  copy_listed_rows<THREADS, Config::VEC>(moves, batch, D);
}
