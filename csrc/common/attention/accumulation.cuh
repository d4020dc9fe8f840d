// How attention's kernels keep their sums over keys accurate and cheap.
#pragma once

// A row's maximum moves only when a score passes it by this many powers of two, so that most tiles
// need no rescaling.
constexpr float RESCALE_THRESHOLD = 4.f;

// The tensor cores truncate as they accumulate, which takes about 2^-26 of a sum for each term: 2%
// at a million keys. So no accumulator takes more than 2^MAX_STRETCH_BITS keys, and these stretches
// are added up outside the tensor cores.
constexpr int MAX_STRETCH = 1 << Config::MAX_STRETCH_BITS;
