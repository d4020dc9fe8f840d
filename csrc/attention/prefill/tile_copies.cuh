// How the producer warpgroup of prefill.cu copies a tile. It uses cp.async, which suits pages of
// any size, and fills with zeros the places that may hold anything.
//
// Each thread finds where one row lies, and then eight threads copy it. An e4m3 lands in the place
// that it will fill as 16 bits, and the thread that copied it widens it there.
#pragma once
#include "attention/prefill/work_feed.cuh"
#include "common/tensor.cuh"

// Eight threads copy a row, so the warpgroup takes 16 rows in each step, and each warp four. This
// is which of its warp's rows of a tile a thread finds the source of. The last lanes may repeat
// one.
template <int HEIGHT>
int own_source() {
  return min(lane_id(), HEIGHT / 4 - 1);
}

template <int HEIGHT>
int own_row() {
  constexpr int STEPS = HEIGHT / 16;
  return own_source<HEIGHT>() % STEPS * 16 + producer_warp() * 4 + own_source<HEIGHT>() / STEPS;
}

// The elements that a thread copies at once, and the blocks of 64 that eight threads so cover.
template <class T>
constexpr int SPAN = sizeof(T) == 1 ? Config::E4M3_SPAN : 8;
template <class T>
constexpr int PASS_BLOCKS = SPAN<T> / 8;

// Whether this thread's e4m3 land in the second of the two pieces that they will fill. That keeps a
// row's eight threads in different banks.
template <class T>
bool lands_high() {
  return PASS_BLOCKS<T> == 2 && lane_id() % 8 >= 4;
}

// The piece of 16 bytes where this thread's copy lands, in one step of the pass over these tiles.
template <class T, int HEIGHT>
unsigned char* own_piece(SwizzledTile<HEIGHT>* tiles, int step) {
  const int column = lane_id() % 8 * SPAN<T>;
  const int byte = column % 64 * 2 + lands_high<T>() * 16;
  return tiles[column / 64].at(int(threadIdx.x % 128) / 8, byte) + step * 16 * 128;
}

// `own` is where this thread's row lies, or null for a row of zeros.
template <int BLOCKS, class T, int HEIGHT>
void copy_rows(ProducerStorage& storage, SwizzledTile<HEIGHT>* tiles, const T* own, int size) {
  constexpr int STEPS = HEIGHT / 16;
  constexpr int BATCH = STEPS % 4 ? STEPS : 4;
  const void** sources = storage.row_sources[producer_warp()];
  __syncwarp();
  sources[own_source<HEIGHT>()] = own;
  __syncwarp();
  constexpr int LAST_PASS = BLOCKS - PASS_BLOCKS<T>;
  static_assert(LAST_PASS % PASS_BLOCKS<T> == 0);
  const int column = lane_id() % 8 * SPAN<T>;
  const bool has_last_pass = Config::WHOLE_BLOCKS || LAST_PASS * 64 + column < size;
  UNROLL
  for (int first = 0; first < STEPS; first += BATCH) {
    const T* rows[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      rows[i] = (const T*)sources[lane_id() / 8 * STEPS + first + i];
    }
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      UNROLL
      for (int block = 0; block < BLOCKS; block += PASS_BLOCKS<T>) {
        cp_async<SPAN<T> * sizeof(T)>(own_piece<T>(tiles + block, first + i),
                                      rows[i] + column + block * 64,
                                      rows[i] && (block < LAST_PASS || has_last_pass));
      }
    }
  }
}

template <class T>
Fragment widened(unsigned low, unsigned high) {
  return {upcast_e4m3_pair<T>(low), upcast_e4m3_pair<T>(low >> 16), upcast_e4m3_pair<T>(high),
          upcast_e4m3_pair<T>(high >> 16)};
}

// A stage of e4m3 whose copies have started, and which is not yet widened.
struct LandingStage {
  KeyTile* tiles = nullptr;
  Mbarrier* full;
  bool is_values;

  template <class T, int BLOCKS>
  void widen() const {
    constexpr int STEPS = Config::TILE_KEYS / 16, WORDS = SPAN<e4m3> / 4;
    constexpr int BATCH = STEPS % 2 ? 1 : const_min(STEPS, 8 / WORDS);
    struct alignas(4 * WORDS) Landed {
      unsigned words[WORDS];
    };
    const bool is_high = lands_high<e4m3>();
    const int to_other_piece = (lane_id() / 8 + is_high) % 2 ? -16 : 16;  // under the swizzle
    UNROLL
    for (int block = 0; block < BLOCKS; block += PASS_BLOCKS<e4m3>) {
      UNROLL
      for (int first = 0; first < STEPS; first += BATCH) {
        Landed landed[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++) {
          landed[i] = *(const Landed*)own_piece<e4m3>(tiles + block, first + i);
        }
        UNROLL
        for (int i = 0; i < BATCH; i++) {
          unsigned char* piece = own_piece<e4m3>(tiles + block, first + i);
          const unsigned *low = landed[i].words, *high = low + WORDS - 2;
          *(Fragment*)piece = widened<T>(is_high ? high[0] : low[0], is_high ? high[1] : low[1]);
          if constexpr (WORDS == 4) {
            *(Fragment*)(piece + to_other_piece) =
                widened<T>(is_high ? low[0] : high[0], is_high ? low[1] : high[1]);
          }
        }
      }
    }
  }

  // LATER groups of copies may still be in flight.
  template <int LATER>
  void finish() {
    if (!tiles) {
      return;
    }
    cp_async_wait<LATER>();
    if (!Config::MLA && is_values) {
      widen<Value, Config::V_BLOCKS>();
    } else {
      widen<Config::Query, Config::K_BLOCKS>();
    }
    full->arrive();
    tiles = nullptr;
  }
};
