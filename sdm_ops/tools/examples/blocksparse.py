"""The block-sparse examples. A `mask` replaces a random one that stores `percent` of its blocks."""

from typing import Any

import torch
from torch import Tensor

from ...blocksparse.layout import BlockLayout
from ...runtime.sizes import ceil_div
from .example import BF16, F16, F32, Arguments, Draw, example

MAX_MASK = 2**22  # blocks, stored or not, since the layout is really built

_FLOAT32_BLOCKS = dict(block=128, dtype=F32)  # which take the most registers
_ONE_FULL_ROW = torch.eye(128, dtype=torch.bool)[None].index_fill(1, torch.tensor(0), True)


def _layout(
    draw: Draw,
    rows: int,
    columns: int,
    block: int,
    percent: int,
    mask: Any,
    capacity: int | None = None,
) -> BlockLayout:
    if mask is None:
        shape = ceil_div(rows, block), ceil_div(columns, block)
        if rows % block or columns % block or shape[0] * shape[1] > MAX_MASK:
            expected = f"up to {MAX_MASK:,} whole blocks of {block}"
            raise ValueError(f"expected a sparse matrix of {expected}, got {rows} x {columns}")
        mask = torch.rand(1, *shape, generator=draw.generator) < percent / 100
    if capacity is None:
        return BlockLayout(mask, block).to(draw.device)
    return BlockLayout(mask.to(draw.device), block, capacity)


def _sparse_call(
    draw: Draw, layout: BlockLayout, Z: int, dtype: torch.dtype, **shapes: tuple[int, int] | None
) -> Arguments:
    """Each operand has a dense shape, or else is sparse."""
    sparse_shape = (layout.nnz, layout.block, layout.block)
    operands = {
        name: draw.normal(dtype, Z, *(sparse_shape if shape is None else (layout.shape[0], *shape)))
        for name, shape in shapes.items()
    }
    return operands | {"index": layout.index, "sizes": layout.sizes}


@example(_FLOAT32_BLOCKS, differentiable=["a", "b"])
def blocksparse_sdd(
    draw: Draw, M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16, *, Z: int = 1, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, M, N, block, percent, mask)
    return _sparse_call(draw, layout, Z, dtype, a=(M, K), b=(K, N))


@example(
    _FLOAT32_BLOCKS,
    dict(M=2048, N=2048, K=2048, block=16, mask=_ONE_FULL_ROW),
    dict(M=256, N=16384, K=2**17, block=128),  # whose sums are taken in stretches
    differentiable=["values", "b"],
)
def blocksparse_dsd(
    draw: Draw, M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16, *, Z: int = 1, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, M, K, block, percent, mask)
    return _sparse_call(draw, layout, Z, dtype, values=None, b=(K, N))


@example(_FLOAT32_BLOCKS, differentiable=["a", "values"])
def blocksparse_dds(
    draw: Draw, M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16, *, Z: int = 1, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, K, N, block, percent, mask)
    return _sparse_call(draw, layout, Z, dtype, a=(M, K), values=None)


@example({}, dict(capacity=500), differentiable=["values"])
def blocksparse_softmax(
    draw: Draw, M: int = 4096, N: int = 4096, block: int = 64, percent: int = 10,
    capacity: int | None = None, dtype: torch.dtype = BF16,
    *, Z: int = 1, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, M, N, block, percent, mask, capacity)
    return _sparse_call(draw, layout, Z, dtype, values=None)


@example(
    {},
    dict(Z=1, Hq=2, Hkv=1, block=16),
    differentiable=["q", "k", "v"],
    other_sizes=[dict(block=128, D=64, dtype=F16), dict(D=256), dict(D=256, block=128, dtype=F32)],
)
def blocksparse_attention(
    draw: Draw, Z: int = 2, Hq: int = 16, Hkv: int = 16, M: int = 4096, N: int = 4096, D: int = 128,
    block: int = 64, percent: int = 10, causal: bool = True, dtype: torch.dtype = BF16,
    *, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, M, N, block, percent, mask)
    keys = {name: draw.normal(dtype, Z, Hkv, N, D) for name in "kv"}
    options = {"index": layout.index, "sizes": layout.sizes, "causal": causal}
    return {"q": draw.normal(dtype, Z, Hq, M, D), **keys, **options}


@example(other_sizes=[dict(block=16)])
def _blocksparse_index(
    draw: Draw, H: int = 16, rows: int = 256, columns: int = 256, block: int = 64, percent: int = 10
) -> Arguments:
    mask = draw.uniform(F32, H, rows, columns) < percent / 200
    return {"mask": mask, "block": block, "capacity": H * rows * columns * percent // 100}
