"""The dense products of the chunked form: one batched matmul that skips a triangle of tiles."""

import enum
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.sizes import ceil_div


class Triangle(enum.IntEnum):
    """What is triangular. Past the diagonal blocks of 128, it is neither read nor written."""

    LOWER_A = 2
    UPPER_A = 3
    LOWER_B = 4
    LOWER_OUT = 5


@triton.jit(do_not_specialize=["middle", "inner", "rows", "triangle"])
def _product(  # type: ignore[no-untyped-def]
    out, a, b, scales, out_strides, a_strides, b_strides, middle, inner, rows, columns, depth,
    triangle, sign, ADD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One BM x BN tile for each program. Bound by the tensor cores."""
    tiles_m, tiles_n = (rows + BM - 1) // BM, (columns + BN - 1) // BN
    batch = (tl.program_id(0) // (tiles_m * tiles_n)).to(tl.int64)
    m = tl.program_id(0) // tiles_n % tiles_m
    # Tiles differ in depth. Alternating their order pairs deep with shallow ones on an SM.
    m = tl.where(batch % 2 == 0, tiles_m - 1 - m, m) * BM
    n = tl.program_id(0) % tiles_n * BN
    if (triangle == 5) & (n >= m + BM):
        return
    first = tl.where(triangle == 3, m, tl.where(triangle == 4, n, 0))
    last = tl.where(triangle == 2, tl.minimum(m + BM, depth), depth)

    z0, z1, z2 = batch // (middle * inner), batch // inner % middle, batch % inner
    i, j = m + tl.arange(0, BM), n + tl.arange(0, BN)
    k = tl.multiple_of(first, BK) + tl.arange(0, BK)
    a += z0 * a_strides[0] + z1 * a_strides[1] + z2 * a_strides[2]
    b += z0 * b_strides[0] + z1 * b_strides[1] + z2 * b_strides[2]
    total = tl.full((BM, BN), 0, tl.float32)
    for _ in range(first, last, BK):
        a_tile = a + i[:, None] * a_strides[3] + k[None, :] * a_strides[4]
        b_tile = b + k[:, None] * b_strides[3] + j[None, :] * b_strides[4]
        left = tl.load(a_tile, k[None, :] < depth, 0.0)
        right = tl.load(b_tile, (k[:, None] < depth) & (j[None, :] < columns), 0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
        k += BK

    total *= sign if scales is None else sign * tl.load(scales + batch)
    out += z0 * out_strides[0] + z1 * out_strides[1] + z2 * out_strides[2]
    out += i[:, None].to(tl.int64) * out_strides[3] + j[None, :]
    inside = (i[:, None] < rows) & (j[None, :] < columns)
    if ADD:
        total += tl.load(out, inside).to(tl.float32)
    tl.store(out, total.to(out.dtype.element_ty), inside)


def multiplier(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    triangle: Triangle,
    scales: Tensor | None = None,
    sign: float = 1.0,
    add: bool = False,
) -> Callable[[Tensor, Tensor, Tensor], None]:
    """`product`, to be called on many `(out, a, b)` with these shapes and strides."""
    lead = 5 - out.dim()
    outer, middle, inner, rows, columns = (1,) * lead + out.shape
    strides = [(0,) * lead + t.stride() for t in (out, a, b)]
    batches = outer * middle * inner
    wide = a.dtype != torch.float32 and batches * rows * columns > 128**3 and columns >= 128
    BM, BK, num_stages = (128, 64, 3) if wide else (64, 128 // a.itemsize, 4)
    launch = _product[(batches * ceil_div(rows, BM) * ceil_div(columns, BM),)]
    rest: tuple[Any, ...] = (
        None if scales is None else scales.contiguous(),
        *strides,
        middle,
        inner,
        rows,
        columns,
    )
    rest += (a.shape[-1], int(triangle), sign, add, BM, BM, BK)

    def multiply(out: Tensor, a: Tensor, b: Tensor) -> None:
        with torch.cuda.device_of(out):
            launch(out, a, b, *rest, num_stages=num_stages)

    return multiply


def product(out: Tensor, a: Tensor, b: Tensor, *options: Any, **named: Any) -> None:
    """`out (+)= sign * scales * a @ b`, over up to three batch dimensions, with a scale for each.

    `a` has a multiple of 128 rows, of which `out` may leave off the last.
    """
    if out.numel():
        multiplier(out, a, b, *options, **named)(out, a, b)
