"""The cases for the block-sparse ops, in bfloat16, with row-major operands."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...blocksparse import functions
from ...blocksparse.layout import BlockLayout
from ...runtime.sizes import ceil_div
from .case import Case, Workload, normal, relative_error
from .timing import COLD_BYTES

PEER = "Triton 3.0 blocksparse"
BASELINES = ("cuBLAS dense", "dense softmax")
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")
_SIDE = 4096


def _random(density: float, full_row: bool, side: int) -> Tensor:
    mask = torch.rand(1, side, side, device="cuda") < density
    mask[:, 0] |= full_row
    return mask


def local_and_strided(side: int) -> Tensor:
    """Causally: the nearest four, and every eighth."""
    column = torch.arange(side, device="cuda")
    row = column[:, None]
    return ((row >= column) & ((row - column < 4) | (column % 8 == 0))).expand(16, -1, -1)


def _product(
    mode: str, block: int, mask_of: Callable[[int], Tensor], Z: int, free: int, side: int = _SIDE
) -> Workload:
    layout = BlockLayout(mask_of(side // block), block)
    H, stored = layout.shape[0], Z * layout.nnz * block**2

    def make() -> tuple[Tensor, Tensor]:
        values, tall = normal(Z, layout.nnz, block, block), normal(Z, H, side, free)
        if mode == "sdd":  # attention's second operand is K.T
            return tall, normal(*tall.shape).mT if free < side else normal(*tall.shape)
        return (values, tall) if mode == "dsd" else (tall, values)

    def dense(operands: tuple[Tensor, ...]) -> list[Tensor]:
        return [
            layout.unpack(x) if k == "s" else x for k, x in zip(mode[1:], operands, strict=True)
        ]

    least_bytes = 2 * (stored + 2 * Z * H * side * free)
    sets = [make()]
    sets += [make() for _ in range(ceil_div(COLD_BYTES, sum(x.nbytes for x in sets[0])) - 1)]
    calls = [partial(getattr(functions, f"blocksparse_{mode}"), *x, layout) for x in sets]

    def errors() -> dict[str, float]:
        expected = torch.matmul(*(x.float() for x in dense(sets[0])))
        return {
            "out": relative_error(calls[0](), layout.pack(expected) if mode == "sdd" else expected)
        }

    baseline = [partial(torch.matmul, *dense(x)) for x in sets]
    operations = (torch.bfloat16, 2 * stored * free)
    return Workload(
        calls, errors, 2e-3, least_bytes, {"cuBLAS dense": baseline}, operations=operations
    )


def _softmax() -> Workload:
    layout = BlockLayout(local_and_strided(_SIDE // 64), 64)
    sets = [normal(2, layout.nnz, 64, 64) for _ in range(2)]
    calls = [partial(functions.blocksparse_softmax, x, layout, 0.5, True) for x in sets]

    def errors() -> dict[str, float]:
        hidden = layout.unpack(torch.ones_like(sets[0])).tril() == 0
        expected = (layout.unpack(sets[0]).float() / 2).masked_fill(hidden, -torch.inf).softmax(-1)
        return {"out": relative_error(calls[0](), layout.pack(expected))}

    baseline = partial(torch.softmax, layout.unpack(sets[0]), -1)
    return Workload(calls, errors, 2e-3, 2 * sets[0].nbytes, {"dense softmax": [baseline]})


def _square(mode: str, block: int, density: float, us: float) -> Case:
    return Case(partial(_product, mode, block, partial(_random, density, False), 1, _SIDE), us)


def _uneven(full_row: bool) -> Case:
    return Case(partial(_product, "dsd", 64, partial(_random, 0.02, full_row), 1, 512, 16384))


# The peer's times for blocks of 16, 32, 64 and 128
_PEER_US = {
    ("dds", 0.1): (301.4, 99.6, 56.3, 45.1),
    ("dds", 0.5): (1252, 362.0, 203.4, 146.2),
    ("dsd", 0.1): (127.1, 74.3, 51.4, 41.6),
    ("dsd", 0.5): (595.0, 326.3, 202.1, 147.2),
    ("sdd", 0.1): (472.9, 123.2, 48.3, 43.7),
    ("sdd", 0.5): (2323, 590.4, 268.6, 153.0),
}
CASES = {
    "dsd attention": Case(partial(_product, "dsd", 64, local_and_strided, 2, 128), 74.7),
    "sdd attention": Case(partial(_product, "sdd", 64, local_and_strided, 2, 128), 101.4),
    **{
        f"{mode} block{block} density{density}": _square(mode, block, density, us)
        for (mode, density), times in _PEER_US.items()
        for block, us in zip((16, 32, 64, 128), times, strict=True)
    },
    "dsd short rows": _uneven(False),
    "dsd short rows, one full": _uneven(True),
    "softmax attention": Case(_softmax),
}
