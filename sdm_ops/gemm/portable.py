"""The FP8 products in Triton, for the cards that have FP8 but are not Hopper."""

import triton
import triton.language as tl

from ..runtime.builder import PlanBuilder
from ..runtime.sizes import ceil_div, next_power_of_two
from ..runtime.spec import TensorSpec
from ..runtime.triton_kernel import triton_kernel
from .inputs import BLOCK, Mode, Product

_OFFSETS = tl.constexpr(int(Mode.OFFSETS))
_ROW_GROUPS = tl.constexpr(int(Mode.ROW_GROUPS))
_MASKED = tl.constexpr(int(Mode.MASKED))
_WGRAD = tl.constexpr(int(Mode.WGRAD))
_BLOCK_K = tl.constexpr(BLOCK)
_GROUPS_AT_ONCE = tl.constexpr(256)
_BAND_HEIGHT = tl.constexpr(8)  # tiles: those in flight form a square, whose operands stay in L2


@triton.jit
def _rasterise(tile, tiles_down, tiles_across):  # type: ignore[no-untyped-def]
    """A tile's row and column."""
    top = tile // (_BAND_HEIGHT * tiles_across) * _BAND_HEIGHT
    band_height = tl.minimum(_BAND_HEIGHT, tiles_down - top)
    in_band = tile - top * tiles_across
    return top + in_band % band_height, in_band // band_height


@triton.jit
def _find_group(offsets, stride, tile_row, M, G, BLOCK_M: tl.constexpr):  # type: ignore[no-untyped-def]
    """The group, first row and end row of a row of tiles, and whether the offsets are bad.

    The padding is group G. Past it, the range of rows is empty.
    """
    group = G
    first = M
    end = M
    counted = tile_row * 0
    bad = tile_row * 0
    for start in range(0, G + 1, _GROUPS_AT_ONCE):
        g = start + tl.arange(0, _GROUPS_AT_ONCE).to(tl.int64)
        ends = tl.load(offsets + g * stride, g < G, M)
        begins = tl.where(g > 0, tl.load(offsets + (g - 1) * stride, (g > 0) & (g <= G), M), 0)
        bad |= tl.max(((ends < begins) | (ends > M)).to(tl.int32))
        heights = tl.cdiv(ends - begins, BLOCK_M).to(tl.int32)
        within = tile_row - (counted + tl.cumsum(heights) - heights)
        hit = (within >= 0) & (within < heights)
        group += tl.sum(tl.where(hit, g - G, 0)).to(tl.int32)
        first += tl.sum(tl.where(hit, begins + within * BLOCK_M - M, 0)).to(tl.int32)
        end += tl.sum(tl.where(hit, ends - M, 0)).to(tl.int32)
        counted += tl.sum(heights)
    bad = bad > 0
    first = tl.where(bad, tile_row * BLOCK_M, first)
    return tl.where(bad, G, group), first, tl.where(bad, M, end), bad


@triton.jit
def _find_k_range(offsets, stride, group, K):  # type: ignore[no-untyped-def]
    """A group's part of K in a weight gradient, and whether it is bad."""
    begin = tl.load(offsets + (group - 1) * stride, group > 0, 0)
    end = tl.load(offsets + group * stride)
    bad = (begin < 0) | (end < begin) | (end > K)
    bad |= ((begin % _BLOCK_K != 0) & (begin < K)) | ((end % _BLOCK_K != 0) & (end < K))
    return begin, end, bad


@triton.jit
def _multiply_tile(  # type: ignore[no-untyped-def]
    out, a, b, a_scale, b_scale, bias, residual, grouping,
    out_strides, a_strides, b_strides, a_scale_strides, b_scale_strides, vector_stride,
    residual_stride, M, N, K, G, tiles_down, number,
    MODE: tl.constexpr, ACCUMULATE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tiles_across = tl.cdiv(N, BLOCK_N)
    batch = number // (tiles_down * tiles_across)
    tile = number % (tiles_down * tiles_across)
    tile_row, tile_column = _rasterise(tile, tiles_down, tiles_across)

    # Schedule: the tile's group, its rows and its part of K.
    group = batch
    first = tile_row * BLOCK_M
    end = M
    k_begin = K * 0
    k_end = K
    bad = K < 0
    if MODE == _OFFSETS:
        group, first, end, bad = _find_group(grouping, vector_stride, tile_row, M, G, BLOCK_M)
        k_end = tl.where(group == G, 0, K)
    rows = first.to(tl.int64) + tl.arange(0, BLOCK_M)
    columns = tile_column.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    batch = batch.to(tl.int64)
    if MODE == _ROW_GROUPS:
        group = tl.load(grouping + (first // 128 * 128).to(tl.int64) * vector_stride)
        row_groups = tl.load(grouping + rows * vector_stride, rows < M, -1)[:, None]
        k_end = tl.where((group >= 0) & (group < G), K, 0)
    elif MODE == _MASKED:
        count = tl.load(grouping + batch * vector_stride)
        bad = (count < 0) | (count > M)
        end = tl.where(bad, M, count)
    elif MODE == _WGRAD and grouping is not None:
        k_begin, k_end, bad = _find_k_range(grouping, vector_stride, batch, K)
    if first >= end:
        return

    # Main loop. Rows and columns past the end repeat the last one, and are not stored.
    a_batch = batch * (MODE == _MASKED)
    b_batch = group.to(tl.int64) * (MODE != _WGRAD)
    i = tl.minimum(rows, end - 1)
    j = tl.minimum(columns, N - 1)
    scale_row = j if MODE == _WGRAD else tile_column.to(tl.int64) * BLOCK_N // 128
    a += a_batch * a_strides[0] + i[:, None] * a_strides[1]
    b += b_batch * b_strides[0] + j[None, :] * b_strides[1]
    a_scale += a_batch * a_scale_strides[0] + i * a_scale_strides[1]
    b_scale += b_batch * b_scale_strides[0] + scale_row * b_scale_strides[1]
    acc = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    idle = bad | (k_begin == k_end)
    first_k_block = tl.where(idle, 0, k_begin // _BLOCK_K)
    end_k_block = tl.where(idle, 0, tl.cdiv(k_end, _BLOCK_K))
    for k_block in range(first_k_block, end_k_block):
        k = k_block * _BLOCK_K + tl.arange(0, _BLOCK_K)
        a_tile = tl.load(a + k[None, :], k[None, :] < K, 0.0)
        b_tile = tl.load(b + k[:, None], k[:, None] < K, 0.0)
        scale_column = tl.cast(k_block, tl.int64)
        row_scales = tl.load(a_scale + scale_column * a_scale_strides[2])
        scales = row_scales[:, None] * tl.load(b_scale + scale_column * b_scale_strides[2])
        acc += tl.dot(a_tile, b_tile) * scales

    # Epilogue.
    if bias is not None:
        acc += tl.load(bias + j * vector_stride).to(tl.float32)[None, :]
    if residual is not None:
        acc += tl.load(residual + i[:, None] * residual_stride + j[None, :]).to(tl.float32)
    if MODE == _ROW_GROUPS:
        acc = tl.where((row_groups != group) | (row_groups >= G), float("nan"), acc)
        acc = tl.where(row_groups < 0, 0.0, acc)
    out += batch * out_strides[0] + rows[:, None] * out_strides[1] + columns[None, :]
    inside = (rows[:, None] < end) & (columns[None, :] < N)
    if ACCUMULATE:
        acc += tl.load(out, inside)
    tl.store(out, tl.where(bad, float("nan"), acc).to(out.dtype.element_ty), inside)


# The scales' strides change with M.
@triton_kernel(varying=["M", "G", "tiles_down", "tiles", "a_scale_strides", "b_scale_strides"])
def fp8_gemm_portable(  # type: ignore[no-untyped-def]
    out, a, b, a_scale, b_scale, bias, residual, grouping,
    out_strides, a_strides, b_strides, a_scale_strides, b_scale_strides, vector_stride,
    residual_stride, M, N, K, G, tiles_down, tiles,
    MODE: tl.constexpr, ACCUMULATE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program owns one tile, or under a cap on the SMs several.

    `vector_stride` is that of `bias` or `grouping`: none has both.
    """
    for number in range(tl.program_id(0), tiles, tl.num_programs(0)):
        _multiply_tile(
            out, a, b, a_scale, b_scale, bias, residual, grouping,
            out_strides, a_strides, b_strides, a_scale_strides, b_scale_strides, vector_stride,
            residual_stride, M, N, K, G, tiles_down, number, MODE, ACCUMULATE, BLOCK_M, BLOCK_N,
        )  # fmt: skip


def plan_product(
    plan: PlanBuilder, out: TensorSpec, x: Product[TensorSpec], G: int, rows: int
) -> None:
    """All tensors have a first dimension. `rows` is what a group is taken to have."""
    batches, M, N = out.shape
    block_m = min(128, max(16, next_power_of_two(rows)))
    block_n = max(32, block_m)
    mode = x.mode.tiled_as()
    tiles_down = ceil_div(M, block_m) + (G if mode is Mode.OFFSETS else 0)
    tiles = batches * tiles_down * ceil_div(N, block_n)
    vector = x.bias or x.grouping
    launch = fp8_gemm_portable(
        min(tiles, x.max_sms or tiles),
        warps=8 if block_m == 128 else 4,
        stages=3 if block_m == 128 else 4,
        out=out,
        a=x.a,
        b=x.b,
        a_scale=x.a_scale,
        b_scale=x.b_scale,
        bias=x.bias,
        residual=x.residual,
        grouping=x.grouping,
        out_strides=out.strides[:2],
        a_strides=x.a.strides[:2],
        b_strides=x.b.strides[:2],
        a_scale_strides=x.a_scale.strides,
        b_scale_strides=x.b_scale.strides,
        vector_stride=vector.strides[0] if vector else 0,
        residual_stride=x.residual.strides[0] if x.residual else 0,
        M=M,
        N=N,
        K=x.a.shape[-1],
        G=G,
        tiles_down=tiles_down,
        tiles=tiles,
        MODE=int(mode),
        ACCUMULATE=x.accumulate,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    plan.launch(launch)
