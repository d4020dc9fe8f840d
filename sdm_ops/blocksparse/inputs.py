"""The arguments of the block-sparse ops, and what makes them valid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.checks import FLOATS, Checker
from ..runtime.sizes import ceil_div
from .index import FORMAT, STRIP, Index, Sizes

BLOCKS = (16, 32, 64, 128)
MAX_BLOCKS, MAX_ROWS, MAX_SIZE = 2**26, 2**22, 2**30


def check_mask(mask: Tensor, block: int) -> None:
    check = Checker("BlockLayout", mask.device)
    check.tensor("mask", mask, ["H", "rows", "cols"], [torch.bool])
    if block not in BLOCKS:
        raise ValueError(check.error("block", "to be 16, 32, 64 or 128", block))
    check.within("H times the longer side of mask", len(mask) * max(mask.shape[1:]), 0, MAX_ROWS)
    check.within("the elements of mask", mask.numel(), 0, 2**34)
    check.within("the stored blocks", int(mask.count_nonzero()), 0, MAX_BLOCKS)


def check_operands(
    op: str, index: Tensor, integers: Sequence[int], **operands: tuple[Tensor, Sequence[str] | None]
) -> dict[str, int]:
    """Takes each operand with its last two dimensions, or None if it is sparse. Returns the sizes.

    The layout's sides, in elements, are "rows" and "columns".
    """
    first, _ = next(iter(operands.values()))
    check = Checker(op, first.device)
    if len(integers) != len(Sizes._fields) or integers[0] != FORMAT or integers[1] not in BLOCKS:
        raise ValueError(check.error("sizes", "from a BlockLayout", list(integers)))
    sizes = Sizes(*integers)
    check.sizes |= {"H": sizes.H, "nnz": sizes.blocks, "block": sizes.block}
    check.sizes |= {"rows": sizes.rows * sizes.block, "columns": sizes.columns * sizes.block}
    check.sizes["length"] = sum(rows * width for rows, width in sizes.shapes())
    for name, (x, dims) in operands.items():
        dims = ["Z", "H", *dims] if dims else ["Z", "nnz", "block", "block"]
        check.tensor(name, x, dims, FLOATS if x is first else [first.dtype])
    if index.device != first.device:
        raise ValueError(check.error("the layout", f"on {first.device}", index.device))
    check.tensor("index", index, ["length"], [torch.int32])
    free = check.sizes.get("dense", 1)
    check.within("the dense size", free, 0, MAX_SIZE)
    lines = check.sizes["Z"] * sizes.H * (sizes.rows + sizes.columns) * sizes.block
    check.within("Z * H * (rows + columns)", lines, 0, MAX_SIZE)
    return check.sizes


def check_index(op: str, flat: Tensor, index: Index) -> None:
    """Raises for an entry that points outside what it indexes. This reads the tensor."""
    _, block, H, rows, columns, blocks, *_ = index.sizes
    limits = [(index.places, [(0, H - 1), (0, rows - 1), (0, columns - 1)])]
    limits += [(index.starts[:, None], [(0, blocks)])]
    for strips, down, across in ((index.by_rows, rows, columns), (index.by_columns, columns, rows)):
        place, slots = [(0, H - 1), (0, ceil_div(down * block, STRIP) - 1)], strips.slots
        task = [*place, *[(0, len(strips.entries))] * 2, (-1, slots - 1)]
        limits += [(index.samples, task)] * (strips is index.by_rows)
        limits += [(strips.entries, [(0, across - 1), *[(-1, blocks - 1)] * (STRIP // block)])]
        limits += [(strips.tasks, task), (strips.joins, [*place, *[(0, slots)] * 2, (-1, -1)])]
    bad = []
    for table, ranges in limits:
        low, high = flat.new_tensor(ranges).T
        bad.append(((table < low) | (table > high)).flatten())
    Checker(op, flat.device).entries("index", flat, torch.cat(bad), "as a BlockLayout makes it")
