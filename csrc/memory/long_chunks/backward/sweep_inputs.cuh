// What the two kernels that take the bank's gradient back through a chunk both read.
#pragma once
#include "memory/long_chunks/backward/hot_groups.cuh"

// Each holds all the chunks of all the streams.
struct SortedTables {
  const TokenInfo* tokens;
  const SortedEntry* sorted;
  const BackwardEntry* entries;
  const int* task_starts;
  int* hot_groups;
};

// The rows that the chunks start from.
struct StartRows {
  Strided<const Bank, 3> banks;
  Strided<const Bank, 2> versions;  // of the rows that an earlier chunk has written
  const int* latest_versions;

  // The slot's version at the start of the token's chunk, or -1 if it has none.
  int version_of(const ChunkShape& shape, i64 chunk, const TokenInfo& token, int slot) const {
    return version_before(latest_versions, shape, chunk, token, slot);
  }

  const Bank* row(const ChunkShape& shape, unsigned stream, const TokenInfo& token, int slot,
                  int version) const {
    return version < 0 ? banks.at(token.bank, stream % shape.H, slot)
                       : versions.at(stream, version);
  }
};

// What an entry adds to its slot's gradient, apart from its weight: -dv for a write, and dy for a
// read. That is its row times its scale.
struct TokenGradients {
  Strided<const Operand, 4> dv_dy;  // [2, streams, N, C, width]
  const float* dv_scales;
  const float* dy_scales;

  const Operand* row(unsigned stream, int n, const BackwardEntry& entry) const {
    return dv_dy.at(entry.is_read, stream, n, entry.token);
  }

  float scale(bool is_read, i64 token) const {
    const float stored = (is_read ? dy_scales : dv_scales)[token];
    return is_read ? stored : -stored;
  }
};
