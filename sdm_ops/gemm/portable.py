"""The FP8 products in Triton, for the cards that have FP8 but are not Hopper."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.sizes import ceil_div, power_of_two
from .inputs import Mode, Product


@triton.jit
def _group_of_tile(offsets, stride, tile, M, G, BM: tl.constexpr):  # type: ignore[no-untyped-def]
    """The group, first row and end row of a tile, and whether the offsets are in disorder.

    The padding is group G. Past it, the range is empty.
    """
    group, first, end, seen, bad = G, M, M, tile * 0, tile * 0
    for start in range(0, G + 1, 256):
        g = start + tl.arange(0, 256).to(tl.int64)
        ends = tl.load(offsets + g * stride, g < G, M)
        begins = tl.where(g > 0, tl.load(offsets + (g - 1) * stride, (g > 0) & (g <= G), M), 0)
        bad |= tl.max(((ends < begins) | (ends > M)).to(tl.int32))
        counts = ((ends - begins + BM - 1) // BM).to(tl.int32)
        within = tile - (seen + tl.cumsum(counts) - counts)
        hit = (within >= 0) & (within < counts)
        group += tl.sum(tl.where(hit, g - G, 0)).to(tl.int32)
        first += tl.sum(tl.where(hit, begins + within * BM - M, 0)).to(tl.int32)
        end += tl.sum(tl.where(hit, ends - M, 0)).to(tl.int32)
        seen += tl.sum(counts)
    bad = bad > 0
    return tl.where(bad, G, group), tl.where(bad, tile * BM, first), tl.where(bad, M, end), bad


# The scales' strides change with M.
@triton.jit(do_not_specialize=["M", "G", "height", "sa_0", "sa_1", "sa_2", "sb_0", "sb_1", "sb_2"])
def _fp8_product(  # type: ignore[no-untyped-def]
    out, a, b, a_scale, b_scale, bias, index, out_strides, a_strides, b_strides,
    sa_0, sa_1, sa_2, sb_0, sb_1, sb_2, line_stride, M, N, K, G, height,
    MODE: tl.constexpr, ACCUMULATE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """One BM x BN tile for each program, in bands of 8 rows of tiles. The modes are `Mode`'s."""
    width = tl.cdiv(N, BN)
    batch, tile = tl.program_id(0) // (height * width), tl.program_id(0) % (height * width)
    top = tile // (8 * width) * 8
    band = tl.minimum(8, height - top)
    m, n = top + (tile - top * width) % band, (tile - top * width) // band
    group, first, end, k_begin, k_end, bad = batch, m * BM, M, K * 0, K, K < 0
    if MODE == 1:
        group, first, end, bad = _group_of_tile(index, line_stride, m, M, G, BM)
        k_end = tl.where(group == G, 0, K)
    rows, columns = first.to(tl.int64) + tl.arange(0, BM), n.to(tl.int64) * BN + tl.arange(0, BN)
    batch = batch.to(tl.int64)
    if MODE == 2:
        group = tl.load(index + (first // 128 * 128).to(tl.int64) * line_stride)
        own = tl.load(index + rows * line_stride, rows < M, -1)[:, None]
        k_end = tl.where((group >= 0) & (group < G), K, 0)
    elif MODE == 3:
        count = tl.load(index + batch * line_stride)
        bad = (count < 0) | (count > M)
        end = tl.where(bad, M, count)
    elif MODE == 4 and index is not None:
        k_begin = tl.load(index + (batch - 1) * line_stride, batch > 0, 0)
        k_end = tl.load(index + batch * line_stride)
        bad = (k_begin < 0) | (k_end < k_begin) | (k_end > K)
        bad |= ((k_begin % 128 != 0) & (k_begin < K)) | ((k_end % 128 != 0) & (k_end < K))
    if first >= end:
        return

    a_batch, b_batch = batch * (MODE == 3), group.to(tl.int64) * (MODE != 4)
    # Lines past the end repeat the last one, and are not stored.
    i, j = tl.minimum(rows, end - 1), tl.minimum(columns, N - 1)
    a += a_batch * a_strides[0] + i[:, None] * a_strides[1]
    b += b_batch * b_strides[0] + j[None, :] * b_strides[1]
    a_scale += a_batch * sa_0 + i * sa_1
    b_scale += b_batch * sb_0 + (j if MODE == 4 else n.to(tl.int64) * BN // 128) * sb_1
    total = tl.full((BM, BN), 0, tl.float32)
    idle = bad | (k_begin == k_end)
    for step in range(tl.where(idle, 0, k_begin // 128), tl.where(idle, 0, (k_end + 127) // 128)):
        k = step * 128 + tl.arange(0, 128)
        left = tl.load(a + k[None, :], k[None, :] < K, 0.0)
        right = tl.load(b + k[:, None], k[:, None] < K, 0.0)
        far = tl.cast(step, tl.int64)
        scales = tl.load(a_scale + far * sa_2)[:, None] * tl.load(b_scale + far * sb_2)
        total += tl.dot(left, right) * scales

    if bias is not None:
        total += tl.load(bias + j * line_stride).to(tl.float32)[None, :]
    if MODE == 2:
        total = tl.where(own < 0, 0.0, tl.where((own != group) | (own >= G), float("nan"), total))
    out += batch * out_strides[0] + rows[:, None] * out_strides[1] + columns[None, :]
    inside = (rows[:, None] < end) & (columns[None, :] < N)
    if ACCUMULATE:
        total += tl.load(out, inside)
    tl.store(out, tl.where(bad, float("nan"), total).to(out.dtype.element_ty), inside)


def product(out: Tensor, x: Product, G: int, rows: int) -> None:
    """`rows` is what a group is taken to have."""
    (batches, M, N), K = out.shape, x.a.shape[-1]
    BM = min(128, max(16, power_of_two(rows)))
    BN = 128 if BM == 128 else 64 if BM == 64 else 32
    height = ceil_div(M, BM) + G * (x.mode == Mode.OFFSETS)
    line = x.grouping if x.bias is None else x.bias  # no product has both
    with torch.cuda.device_of(out):
        _fp8_product[(batches * height * ceil_div(N, BN),)](
            out, x.a, x.b, x.a_scale, x.b_scale, x.bias, x.grouping,
            *(t.stride()[:2] for t in (out, x.a, x.b)), *x.a_scale.stride(), *x.b_scale.stride(),
            0 if line is None else line.stride(0), M, N, K, G, height, int(x.mode), x.accumulate,
            BM, BN, num_warps=8 if BM == 128 else 4, num_stages=3 if BM == 128 else 4,
        )  # fmt: skip
