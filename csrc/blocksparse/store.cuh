// Writes a tile's sums. They go through shared memory 64 x 64 at a time, so that the stores can
// follow the output's rows. The output is [z, head or block, line of the strip, wide line].
// Macros: those of tile.cuh; Out; OUT_BY_WIDE (its contiguous side); ALIGNED (its rows, to 16 bytes).
#pragma once
#include "blocksparse/tile.cuh"

// One for each warpgroup. `blocks` is where sdd's results go: a row for each entry.
struct Staging { Panel<64> panels[2]; int blocks[64 * SLABS / at_most(BLOCK, 64) * STACKED]; };

// This thread's element of `blocks`, to be fetched well before it is needed.
inline int sampled_block(const Task& task, const Entry* entries) {
  const int thread = threadIdx.x % 128, entry = task.begin + threadIdx.x / 128 * 64 * SLABS / BLOCK + thread / STACKED;
  return thread < sizeof(Staging::blocks) / 4 && entry < task.end ? entries[entry].blocks[thread % STACKED] : -1;
}

// Lays out a lane's 32 sums. 16-bit results take one panel, and float32 two.
template <class T, class Sum> void stage(Panel<64>* panels, Sum sum) {
  const int lane = lane_index(), own = threadIdx.x / 32 % 4 * 16;
  if constexpr (WGMMA && sizeof(T) == 2) {
    UNROLL for (int n = 0; n < 64; n += 16) {
      unsigned pairs[4];
      UNROLL for (int i = 0; i < 4; i++) pairs[i] = pack(T{}, sum(n / 2 + i * 2), sum(n / 2 + i * 2 + 1));
      const int wide = own + lane / 8 % 2 * 8, line = n + lane / 16 * 8;
      store_matrices<OUT_BY_WIDE>(OUT_BY_WIDE ? panels->at(line + lane % 8, wide * 2)
          : panels->at(wide + lane % 8, line * 2), pairs);
    }
  } else {
    UNROLL for (int i = 0; i < 32; i++) {
      const int wide = own + lane / 4 + i / 2 % 2 * 8, line = i / 4 * 8 + lane % 4 * 2 + i % 2,
          byte = (OUT_BY_WIDE ? wide : line) * sizeof(T);
      assign(*(T*)panels[byte / 128].at(OUT_BY_WIDE ? line : wide, byte % 128), sum(i));
    }
  }
}

// The strip goes to matrix `index` of `out`, from line `top` on.
template <class T>
void store(const Strided<T, 4>& out, int index, int top, Sums& sums, Staging& staging, int group, const Note& note,
    int block, const Sizes& sizes) {
  constexpr int VEC = ALIGNED ? 16 / sizeof(T) : 1, ROWS_AT_ONCE = 128 * VEC / 64;
  const int thread = threadIdx.x % 128, column = thread * VEC % 64, lines = sizes.lines - note.task.strip * STRIP;
  if (note.bad) UNROLL for (auto& slab : sums) UNROLL for (auto& part : slab) UNROLL for (float& sum : part)
    sum = not_a_number();
  UNROLL for (int s = 0; s < SLABS; s++) {
    const int slab = group * SLABS + s;
    const auto present = [&](int half) { return !SAMPLED || note.mask >> mask_bit(slab, 0, half) & 1; };
    constexpr int TOGETHER = 4 / sizeof(T);  // halves of the strip that the panels hold
    UNROLL for (int first = 0; first < 2; first += TOGETHER) {
      sync_warpgroups();
      if (SAMPLED && s == 0 && first == 0 && thread < sizeof(staging.blocks) / 4) staging.blocks[thread] = block;
      UNROLL for (int half = first; half < first + TOGETHER; half++) if (present(half))
        stage<T>(staging.panels + half - first, [&](int i) {
          return sums[s][(half * 32 + i) / (PART / 2)][(half * 32 + i) % (PART / 2)];
        });
      sync_warpgroups();
      UNROLL for (int half = first; half < first + TOGETHER; half++) if (present(half)) {
        _Pragma("unroll 4") for (int i = 0; i < 64; i += ROWS_AT_ONCE) {
          const int row = i + thread * VEC / 64, byte = column * sizeof(T);
          const int within = OUT_BY_WIDE ? column : row, wide = slab * 64 + within,
              line = half * 64 + (OUT_BY_WIDE ? row : column);
          struct alignas(VEC * sizeof(T)) Piece { T x[VEC]; };
          const Piece piece = *(const Piece*)staging.panels[half - first + byte / 128].at(row, byte % 128);
          if constexpr (SAMPLED) {
            const unsigned to = staging.blocks[(s * 64 + within) / BLOCK * STACKED + line / BLOCK];
            if (to < sizes.blocks)
              *(Piece*)(out.at(note.z) + u64(to) * (BLOCK * BLOCK) + line % BLOCK * BLOCK + wide % BLOCK) = piece;
          } else if (line < lines && note.first + wide < sizes.dense) {
            T* matrix = out.at(note.z, index);
            *(Piece*)(OUT_BY_WIDE ? matrix + (top + line) * out.strides[2] + (note.first + wide)
                : matrix + (note.first + wide) * out.strides[3] + (top + line)) = piece;
          }
        }
      }
    }
  }
}
