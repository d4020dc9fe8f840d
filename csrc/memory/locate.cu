// Finds each token's Place: one thread for each token, which searches the offsets.
// Macros: Row, Offset, Count (index types).
#include "memory/place.cuh"

// `rows`, `offsets` and `commit` may each be null. With `trim`, uncommitted tokens become padding.
KERNEL(256)
locate(Place* places, Strided<const Row, 1> rows, Strided<const Offset, 1> offsets, Strided<const Count, 1> commit,
       int sequences, int T, i64 total, i64 pool_rows, i64 pad_row, int trim) {
  // Offsets out of order leave no token with a trustworthy owner, so every block checks them all.
  bool disordered = false;
  if (offsets.data)
    for (int i = threadIdx.x; i <= sequences; i += 256)
      disordered |= offsets(i) > T || (i ? offsets(i) < offsets(i - 1) : offsets(i) != 0);
  disordered = __syncthreads_or(disordered);

  const i64 token = blockIdx.x * 256ll + threadIdx.x;
  if (token >= total) return;
  const int t = token % T;
  int sequence = token / T;
  Place place = {sequence, 0, ENDLESS, ENDLESS};
  if (offsets.data) {
    if (disordered || t >= offsets(sequences)) {
      places[token] = {disordered ? INVALID : PADDING, t, t + 1};
      return;
    }
    for (int high = sequences; high - sequence > 1;) {
      const int middle = sequence + (high - sequence) / 2;
      if (offsets(middle) <= t) sequence = middle; else high = middle;
    }
    place = {0, int(offsets(sequence)), int(offsets(sequence + 1)), ENDLESS};
  }
  if (rows.data) place.home = home_of(rows(sequence), pool_rows, pad_row);
  if (commit.data && place.home >= 0) {
    const i64 count = commit(sequence);
    if (count < 0 || count > min(place.end, T) - place.begin) {
      place.home = INVALID;
    } else {
      place.committed = place.begin + count;
      if (trim) place.end = place.committed;
      if (t >= place.end) place.home = PADDING;
    }
  }
  places[token] = place;
}
