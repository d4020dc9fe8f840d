// Stores a tile's accumulators. They go through shared memory 64 x 64 at a time, so that the stores
// can follow the output's rows. The output is [z, head or block, row of the strip, wide line].
#pragma once
#include "blocksparse/mma.cuh"
#include "common/tensor.cuh"

// The blocks of sdd's result in which a consumer has a part: STRIP_BLOCKS for each entry.
constexpr int OUT_BLOCKS = 64 * Config::SLABS / const_min(Config::BLOCK, 64) * STRIP_BLOCKS;

// One for each consumer. 16-bit results take a tile for each half of the strip, and float32 both.
struct EpilogueStorage {
  SwizzledTile<64> tiles[2];
  int out_blocks[OUT_BLOCKS];
};

// This thread's element of `out_blocks`, to be fetched well before it is needed.
inline int fetch_out_block(const Task& task, const Entry* entries) {
  const int thread = threadIdx.x % 128;
  const int entry =
      task.begin + threadIdx.x / 128 * 64 * Config::SLABS / Config::BLOCK + thread / STRIP_BLOCKS;
  return thread < OUT_BLOCKS && entry < task.end ? entries[entry].blocks[thread % STRIP_BLOCKS]
                                                 : -1;
}

inline void fill_with_nan(Accumulators& acc) {
  UNROLL
  for (auto& slab : acc) {
    UNROLL
    for (auto& part : slab) {
      UNROLL
      for (float& sum : part) {
        sum = not_a_number();
      }
    }
  }
}

template <class T>
struct Epilogue {
  static constexpr int VEC = Config::OUT_ALIGNED ? 16 / sizeof(T) : 1;
  static constexpr int HALVES_AT_ONCE = 4 / sizeof(T);  // of the strip
  struct alignas(VEC * sizeof(T)) Vector {
    T x[VEC];
  };

  // The strip goes to matrix `matrix` of `out`, from row `top` on.
  const Strided<T, 4>& out;
  int matrix;
  int top;
  EpilogueStorage& storage;
  int consumer;
  const TileInfo& info;
  const Problem& problem;

  // Of a lane's 32 accumulators in one slab and one half of the strip.
  static float accumulator(const Accumulators& acc, int s, int half, int i) {
    return acc[s][(half * 32 + i) / (MMA_N / 2)][(half * 32 + i) % (MMA_N / 2)];
  }

  static void stage(SwizzledTile<64>* tiles, const Accumulators& acc, int s, int half) {
    const int lane = lane_id();
    const int first_wide = threadIdx.x / 32 % 4 * 16;
    if constexpr (Config::WGMMA && sizeof(T) == 2) {
      UNROLL
      for (int n = 0; n < 64; n += 16) {
        unsigned pairs[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
          pairs[i] = pack<T>(accumulator(acc, s, half, n / 2 + i * 2),
                             accumulator(acc, s, half, n / 2 + i * 2 + 1));
        }
        const int wide = first_wide + lane / 8 % 2 * 8;
        const int row = n + lane / 16 * 8;
        stmatrix<Config::OUT_WIDE_MAJOR>(Config::OUT_WIDE_MAJOR
                                             ? tiles->at(row + lane % 8, wide * 2)
                                             : tiles->at(wide + lane % 8, row * 2),
                                         pairs);
      }
    } else {
      UNROLL
      for (int i = 0; i < 32; i++) {
        const int wide = first_wide + lane / 4 + i / 2 % 2 * 8;
        const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
        const int byte = (Config::OUT_WIDE_MAJOR ? wide : row) * sizeof(T);
        *(T*)tiles[byte / 128].at(Config::OUT_WIDE_MAJOR ? row : wide, byte % 128) =
            from_float<T>(accumulator(acc, s, half, i));
      }
    }
  }

  void store_staged(SwizzledTile<64>* tiles, int s, int half) const {
    const int thread = threadIdx.x % 128;
    const int staged_column = thread * VEC % 64;
    const int byte = staged_column * sizeof(T);
    const int rows_left = problem.rows - info.task.strip * STRIP;
    UNROLL_BY(4)
    for (int i = 0; i < 64; i += 128 * VEC / 64) {
      const int staged_row = i + thread * VEC / 64;
      const int in_slab = Config::OUT_WIDE_MAJOR ? staged_column : staged_row;
      const int wide = (consumer * Config::SLABS + s) * 64 + in_slab;
      const int row = half * 64 + (Config::OUT_WIDE_MAJOR ? staged_row : staged_column);
      const Vector vector = *(const Vector*)tiles[byte / 128].at(staged_row, byte % 128);
      if constexpr (Config::SDD) {
        const unsigned block =
            storage.out_blocks[(s * 64 + in_slab) / Config::BLOCK * STRIP_BLOCKS +
                               row / Config::BLOCK];
        if (block < problem.blocks) {
          *(Vector*)(out.at(info.z) + u64(block) * (Config::BLOCK * Config::BLOCK) +
                     row % Config::BLOCK * Config::BLOCK + wide % Config::BLOCK) = vector;
        }
      } else if (row < rows_left && info.first_wide + wide < problem.dense) {
        T* to = out.at(info.z, matrix);
        if constexpr (Config::OUT_WIDE_MAJOR) {
          *(Vector*)(to + (top + row) * out.strides[2] + (info.first_wide + wide)) = vector;
        } else {
          *(Vector*)(to + (info.first_wide + wide) * out.strides[3] + (top + row)) = vector;
        }
      }
    }
  }

  bool is_stored(int s, int half) const {
    return !Config::SDD || info.mask >> mask_bit(consumer * Config::SLABS + s, 0, half) & 1;
  }

  void store(const Accumulators& acc, int out_block) const {
    const int thread = threadIdx.x % 128;
    UNROLL
    for (int s = 0; s < Config::SLABS; s++) {
      UNROLL
      for (int first = 0; first < 2; first += HALVES_AT_ONCE) {
        sync_warpgroups();
        if (Config::SDD && s == 0 && first == 0 && thread < OUT_BLOCKS) {
          storage.out_blocks[thread] = out_block;
        }
        UNROLL
        for (int half = first; half < first + HALVES_AT_ONCE; half++) {
          if (is_stored(s, half)) {
            stage(storage.tiles + half - first, acc, s, half);
          }
        }
        sync_warpgroups();
        UNROLL
        for (int half = first; half < first + HALVES_AT_ONCE; half++) {
          if (is_stored(s, half)) {
            store_staged(storage.tiles + half - first, s, half);
          }
        }
      }
    }
  }
};
