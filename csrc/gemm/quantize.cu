// Quantises to e4m3 with a scale for each BLOCK_ROWS x 128 values. A block owns 128 x 128 of them
// and a thread 8 x 8, which it reads along whichever side is contiguous. Bound by GPU memory.
// Macros: Value; BLOCK_ROWS; TRANSPOSED (neighbouring rows are neighbours in memory).
#include <ptx_async.cuh>

#include "e4m3.cuh"

// The rows of `data` are padded with zeros to `width`.
struct Result { Strided<e4m3, 2> data; Strided<float, 3> scales; int rows, columns, width; };

template <bool DOWN>
void quantize_tile(const Strided<const Value, 3>& x, const Result& result, unsigned batch, int top, int left,
    bool pow2) {
  const auto& [data, scales, rows, columns, width] = result;
  const int row = top * 128 + threadIdx.x / 16 * 8, column = left * 128 + threadIdx.x % 16 * 8;
  constexpr int VEC = 16 / sizeof(Value);
  Vec<Value, VEC> lines[8][8 / VEC];
  UNROLL for (int i = 0; i < 8; i++) UNROLL for (int j = 0; j < 8; j += VEC) {
    const int r = row + (DOWN ? j : i), c = column + (DOWN ? i : j);
    // Down the rows, a warp takes only 32 bytes of each line, and the other warps the rest.
    if constexpr (DOWN) load_widely<16>(lines[i][j / VEC].words, x.at(batch, r, c), r < rows && c < columns);
    else lines[i][j / VEC].load_once(x.at(batch, r, c), r < rows && c < columns);
  }
  const auto value = [&](int r, int c) { return DOWN ? lines[c][r / VEC][r % VEC] : lines[r][c / VEC][c % VEC]; };

  float peaks[8] = {};
  UNROLL for (int r = 0; r < 8; r++) UNROLL for (int c = 0; c < 8; c++)
    peaks[BLOCK_ROWS == 1 ? r : 0] = max_keeping_nan(peaks[BLOCK_ROWS == 1 ? r : 0], fabsf(value(r, c)));
  UNROLL for (int r = 0; r < (BLOCK_ROWS == 1 ? 8 : 1); r++)
    UNROLL for (int step = 1; step < (BLOCK_ROWS == 1 ? 16 : 32); step *= 2)
    peaks[r] = max_keeping_nan(peaks[r], from_xor(peaks[r], step));
  if constexpr (BLOCK_ROWS > 1) {
    __shared__ float of_warps[8];
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = peaks[0];
    __syncthreads();
    UNROLL for (int w = 0; w < 8; w++) peaks[0] = max_keeping_nan(peaks[0], of_warps[w]);
  }

  // Lane r of each 8 works out the scale of row r.
  float peak = peaks[0];
  if constexpr (BLOCK_ROWS == 1) UNROLL for (int r = 1; r < 8; r++) peak = threadIdx.x % 8 == r ? peaks[r] : peak;
  float own = is_finite(peak) ? fmaxf(peak, 1e-4f) / 448.f : not_a_number();
  if (pow2 && own == own) own = __uint_as_float((__float_as_uint(own) + 0x7fffff) & 0x7f800000);
  const float own_inverse = 1.f / own;
  const int own_row = row + threadIdx.x % 8;
  if (threadIdx.x % 16 < 8 && own_row < rows && own_row % BLOCK_ROWS == 0)
    scales(batch, own_row / BLOCK_ROWS, left) = own;

  UNROLL for (int r = 0; r < 8; r++) {
    const int lane = lane_index() / 8 * 8 + r;
    const float scale = BLOCK_ROWS == 1 ? from_lane(own, lane) : own,
        inverse = BLOCK_ROWS == 1 ? from_lane(own_inverse, lane) : own_inverse;
    float scaled[8];
    UNROLL for (int c = 0; c < 8; c++) {  // one correction rounds the quotient as a division would
      const float guess = value(r, c) * inverse;
      scaled[c] = fmaf(-inverse, fmaf(guess, scale, -value(r, c)), guess);
    }
    if (row + r < rows && column < width) store_e4m3<8>(data.at(batch, row + r) + column, scaled);
  }
}

KERNEL(256)
quantize(Strided<const Value, 3> x, Strided<e4m3, 2> data, Strided<float, 3> scales, int rows, int columns, int width,
    int pow2) {
  const unsigned across = (columns - 1) / 128 + 1, down = (rows - 1) / 128 + 1, batch = blockIdx.x / (across * down);
  // Blocks that run together read neighbouring memory.
  const int left = TRANSPOSED ? blockIdx.x / down % across : blockIdx.x % across,
      top = TRANSPOSED ? blockIdx.x % down : blockIdx.x / across % down;
  let_next_kernel_start(), wait_for_previous_kernel();
  quantize_tile<TRANSPOSED>(x, {data, scales, rows, columns, width}, batch, top, left, pow2);
}

// A row-major matrix and its transpose, by neighbouring blocks, so that it leaves GPU memory once.
KERNEL(256)
quantize_both(Strided<const Value, 3> x, Strided<e4m3, 2> data, Strided<float, 3> scales, Strided<e4m3, 2> turned,
              Strided<float, 3> turned_scales, int rows, int columns, int turned_width) {
  const unsigned across = (columns - 1) / 128 + 1, top = blockIdx.x / 2 / across, left = blockIdx.x / 2 % across;
  let_next_kernel_start(), wait_for_previous_kernel();
  if (blockIdx.x % 2) quantize_tile<true>({x.data, {0, 1, x.strides[1]}},
      {turned, turned_scales, columns, rows, turned_width}, 0, left, top, false);
  else quantize_tile<false>(x, {data, scales, rows, columns, columns}, 0, top, left, false);
}
