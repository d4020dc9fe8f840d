"""The arguments of the block-sparse ops, and what makes them valid."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import Checker
from ..runtime.dtypes import FLOATS
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorLike
from ..runtime.value_checks import check_entries
from .index import FORMAT, STRIP, Sizes, tables

BLOCKS = (16, 32, 64, 128)
MAX_BLOCKS = 2**26
MAX_BLOCK_ROWS = 2**22
MAX_MASK = 2**34
MAX_SIZE = 2**30

SPARSE = ("Z", "nnz", "block", "block")


class Layout(NamedTuple, Generic[TensorLike]):
    """A `BlockLayout` as an op gets it."""

    flat: TensorLike  # the index
    sizes: Sizes


def dense(*sides: str) -> tuple[str, ...]:
    """A dense operand's dimensions. The layout's sides are "rows" and "columns"."""
    return ("Z", "H", *sides)


def check_mask(mask: Tensor, block: int) -> None:
    check = Checker("BlockLayout", mask.device)
    check.tensor("mask", mask, ("H", "rows", "cols"), (torch.bool,))
    if block not in BLOCKS:
        raise check.error("block", "to be 16, 32, 64 or 128", block)
    longer_side = len(mask) * max(mask.shape[1:])
    check.within("H times the longer side of mask", longer_side, 0, MAX_BLOCK_ROWS)
    check.within("the elements of mask", mask.numel(), 0, MAX_MASK)
    check.within("the stored blocks", int(mask.count_nonzero()), 0, MAX_BLOCKS)


def check_operands(
    check: Checker,
    index: Tensor,
    integers: Sequence[int],
    **operands: tuple[Tensor, Sequence[str]],
) -> Layout[Tensor]:
    """Takes each operand with its dimensions, whose sizes it leaves in `check.sizes`."""
    if len(integers) != len(Sizes._fields) or integers[0] != FORMAT or integers[1] not in BLOCKS:
        raise check.error("sizes", "from a BlockLayout", list(integers))
    sizes = Sizes(*integers)
    check.sizes |= {
        "H": sizes.H,
        "nnz": sizes.blocks,
        "block": sizes.block,
        "rows": sizes.rows * sizes.block,
        "columns": sizes.columns * sizes.block,
        "length": sum([rows * width for rows, width in sizes.table_shapes().values()]),
    }
    dtypes: Sequence[torch.dtype] = FLOATS
    for name, (x, dims) in operands.items():
        check.tensor(name, x, dims, dtypes)
        dtypes = (x.dtype,)
    if index.device != check.device:
        raise check.error("the layout", f"on {check.device}", index.device)
    check.tensor("index", index, ("length",), (torch.int32,))
    check.within("the dense size", check.sizes.get("dense", 1), 0, MAX_SIZE)
    lines = check.sizes["Z"] * sizes.H * (sizes.rows + sizes.columns) * sizes.block
    check.within("Z * H * (rows + columns)", lines, 0, MAX_SIZE)
    return Layout(index, sizes)


def _field_ranges(sizes: Sizes) -> dict[str, list[tuple[int, int]]]:
    """The least and the greatest value of each field of each table."""
    heads = (0, sizes.H - 1)
    ranges = {
        "places": [heads, (0, sizes.rows - 1), (0, sizes.columns - 1)],
        "row_starts": [(0, sizes.blocks)],
    }
    for side, down, across, entries, slots in (
        ("row", sizes.rows, sizes.columns, sizes.row_entries, sizes.row_slots),
        ("column", sizes.columns, sizes.rows, sizes.column_entries, sizes.column_slots),
    ):
        strips = (0, ceil_div(down * sizes.block, STRIP) - 1)
        stored_blocks = [(-1, sizes.blocks - 1)] * (STRIP // sizes.block)
        ranges[f"{side}_entries"] = [(0, across - 1), *stored_blocks]
        ranges[f"{side}_tasks"] = [heads, strips, (0, entries), (0, entries), (-1, slots - 1)]
        ranges[f"{side}_splits"] = [heads, strips, (0, slots), (0, slots), (-1, -1)]
    return ranges | {"sdd_tasks": ranges["row_tasks"]}


def check_index(op: str, layout: Layout[Tensor]) -> None:
    """Raises for an entry that points outside what it indexes."""
    ranges, bad = _field_ranges(layout.sizes), []
    for name, table in tables(*layout).items():
        low, high = table.new_tensor(ranges[name]).T
        bad.append(((table < low) | (table > high)).flatten())
    check_entries(op, "index", layout.flat, torch.cat(bad), "as a BlockLayout makes it")
