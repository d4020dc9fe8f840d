"""The dense products of the chunked form: one batched matmul that skips a triangle of tiles."""

import enum

import triton.language as tl

from ....runtime.builder import PlanBuilder
from ....runtime.sizes import ceil_div
from ....runtime.spec import TensorSpec
from ....runtime.triton_kernel import triton_kernel
from .. import tiles


class Triangle(enum.IntEnum):
    """What is triangular. Past the diagonal blocks of 128, it is neither read nor written."""

    NONE = 0
    LOWER_A = 2
    UPPER_A = 3
    LOWER_B = 4
    LOWER_OUT = 5


_LOWER_A = tl.constexpr(int(Triangle.LOWER_A))
_UPPER_A = tl.constexpr(int(Triangle.UPPER_A))
_LOWER_B = tl.constexpr(int(Triangle.LOWER_B))
_LOWER_OUT = tl.constexpr(int(Triangle.LOWER_OUT))

# As bits of float32, which order as magnitudes do, with NaN last: MAX_OPERAND of scaling.cuh.
_MAX_HALF_OPERAND = tl.constexpr(0x477FE000)
_MAX_FLOAT_OPERAND = tl.constexpr(0x7E967699)
_MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton_kernel(varying=["batch_sizes", "M", "triangle"])
def triangular_matmul(  # type: ignore[no-untyped-def]
    out, a, b, scales, overflows, row_counts, out_strides, a_strides, b_strides, row_strides,
    batch_sizes, M, N, K, triangle, factor,
    ADD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program owns one tile. `batch_sizes` has the inner two of three. Bound by tensor cores."""
    tiles_down = (M + BLOCK_M - 1) // BLOCK_M
    tiles_across = (N + BLOCK_N - 1) // BLOCK_N
    batch = (tl.program_id(0) // (tiles_down * tiles_across)).to(tl.int64)
    tile_row = tl.program_id(0) // tiles_across % tiles_down
    # Tiles differ in depth. Alternating their order pairs deep with shallow ones on an SM.
    top = tl.where(batch % 2 == 0, tiles_down - 1 - tile_row, tile_row) * BLOCK_M
    left = tl.program_id(0) % tiles_across * BLOCK_N
    if (triangle == _LOWER_OUT) & (left >= top + BLOCK_M):
        return
    k_begin = tl.where(triangle == _UPPER_A, top, tl.where(triangle == _LOWER_B, left, 0))
    k_end = tl.where(triangle == _LOWER_A, tl.minimum(top + BLOCK_M, K), K)

    z0 = batch // (batch_sizes[0] * batch_sizes[1])
    z1 = batch // batch_sizes[1] % batch_sizes[0]
    z2 = batch % batch_sizes[1]
    of_batch = z0 * row_strides[0] + z1 * row_strides[1] + z2 * row_strides[2]
    if row_counts is not None:  # noqa: SIM102, since Triton must drop this when it compiles
        if top >= tl.load(row_counts + of_batch):
            return
    i = top + tl.arange(0, BLOCK_M)
    j = left + tl.arange(0, BLOCK_N)
    k = tl.multiple_of(k_begin, BLOCK_K) + tl.arange(0, BLOCK_K)
    a += z0 * a_strides[0] + z1 * a_strides[1] + z2 * a_strides[2]
    b += z0 * b_strides[0] + z1 * b_strides[1] + z2 * b_strides[2]
    acc = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for _ in range(k_begin, k_end, BLOCK_K):
        a_pointers = a + i[:, None] * a_strides[3] + k[None, :] * a_strides[4]
        b_pointers = b + k[:, None] * b_strides[3] + j[None, :] * b_strides[4]
        a_tile = tl.load(a_pointers, k[None, :] < K, 0.0)
        b_tile = tl.load(b_pointers, (k[:, None] < K) & (j[None, :] < N), 0.0)
        # In float32, a chunk's terms can cancel too far for three TF32 products.
        acc = tl.dot(a_tile, b_tile, acc, input_precision="ieee")
        k += BLOCK_K

    rows = of_batch + i
    acc *= factor if scales is None else factor * tl.load(scales + rows)[:, None]
    if overflows is not None:
        most = _MAX_FLOAT_OPERAND if out.dtype.element_ty == tl.float32 else _MAX_HALF_OPERAND
        fits = tl.max(acc.to(tl.int32, bitcast=True) & _MAGNITUDE_BITS, 1) <= most
        acc = tl.where(fits[:, None], acc, 0.0)
        nans = tl.full((BLOCK_M,), _NAN_BITS, tl.int32).to(tl.float32, bitcast=True)
        tl.store(overflows + rows, nans, ~fits)
    out += z0 * out_strides[0] + z1 * out_strides[1] + z2 * out_strides[2]
    out += i[:, None].to(tl.int64) * out_strides[3] + j[None, :]
    inside = (i[:, None] < M) & (j[None, :] < N)
    if ADD:
        acc += tl.load(out, inside).to(tl.float32)
    tl.store(out, acc.to(out.dtype.element_ty), inside)


def plan_matmul(
    plan: PlanBuilder,
    out: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    triangle: Triangle,
    scales: TensorSpec | None = None,
    overflows: TensorSpec | None = None,
    row_counts: TensorSpec | None = None,
    factor: float = 1.0,
    add: bool = False,
) -> None:
    """`out (+)= factor * scales * a @ b`, over up to three batch dimensions.

    `a` has a multiple of 128 rows, of which `out` may leave off the last. Give at most one of:

    Args:
        scales: A float for each row of `a`.
        overflows: The same. A row that does not fit an operand is stored as zeros, and its float
            becomes NaN.
        row_counts: For each batch, how many rows are wanted. The others are unspecified.
    """
    by_row = scales or overflows or (row_counts and row_counts[..., None])
    missing = 5 - len(out.shape)
    outer, middle, inner, M, N = (1,) * missing + out.shape
    batches = outer * middle * inner
    block, block_k, stages = tiles.matmul_tile(a.dtype, batches * M * N, N)
    launch = triangular_matmul(
        batches * ceil_div(M, block) * ceil_div(N, block),
        warps=4,
        stages=stages,
        out=out,
        a=a,
        b=b,
        scales=scales,
        overflows=overflows,
        row_counts=row_counts,
        out_strides=(0,) * missing + out.strides,
        a_strides=(0,) * missing + a.strides,
        b_strides=(0,) * missing + b.strides,
        row_strides=(0,) * missing + by_row.strides[:-1] if by_row else (0, 0, 0),
        batch_sizes=(middle, inner),
        M=M,
        N=N,
        K=a.shape[-1],
        triangle=int(triangle),
        factor=factor,
        ADD=add,
        BLOCK_M=block,
        BLOCK_N=block,
        BLOCK_K=block_k,
    )
    plan.launch(launch)
