"""The arguments of the block-sparse ops, and what makes them valid."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import Checker, error_message, is_known
from ..runtime.dtypes import FLOATS
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorLike
from ..runtime.value_checks import check_entries
from .index import FORMAT, PADDED_FORMAT, STRIP, Sizes, tables

BLOCKS = (16, 32, 64, 128)
MAX_BLOCKS = 2**26
MAX_BLOCK_ROWS = 2**22
MAX_MASK = 2**34
MAX_SIZE = 2**30
MAX_HEAD_SIZE = 256

SPARSE = ("Z", "nnz", "block", "block")


class Layout(NamedTuple, Generic[TensorLike]):
    """A `BlockLayout` as an op gets it."""

    flat: TensorLike  # the index
    sizes: Sizes


class Attention(NamedTuple, Generic[TensorLike]):
    """The arguments of `blocksparse_attention`."""

    q: TensorLike  # [Z, Hq, M, D]
    k: TensorLike  # [Z, Hkv, N, D]
    v: TensorLike
    layout: Layout[TensorLike]
    scale: float | None
    causal: bool

    def score_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale


def dense(*sides: str) -> tuple[str, ...]:
    """A dense operand's dimensions. The layout's sides are "rows" and "columns"."""
    return ("Z", "H", *sides)


def check_mask(check: Checker, mask: Tensor, block: int, capacity: int | None) -> None:
    """Without a `capacity` it synchronises."""
    check.tensor("mask", mask, ("H", "rows", "cols"), (torch.bool,))
    if block not in BLOCKS:
        raise check.error("block", "to be 16, 32, 64 or 128", block)
    for side in mask.shape[1:]:
        check.within("H times the longer side of mask", mask.shape[0] * side, 0, MAX_BLOCK_ROWS)
    check.within(
        "the elements of mask", mask.numel(), 0, MAX_MASK if capacity is None else MAX_SIZE
    )
    if capacity is None:
        check.within("the stored blocks", int(mask.count_nonzero()), 0, MAX_BLOCKS)
    else:
        check.within("capacity", capacity, 0, MAX_BLOCKS)


def check_integers(**values: object) -> None:
    """A tensor would have to be read on the host."""
    for name, value in values.items():
        if not isinstance(value, Integral | torch.SymInt):
            got = type(value).__name__
            raise TypeError(error_message("BlockLayout", name, "to be an integer", got))


def check_capacity(op: str, mask: Tensor, capacity: int) -> None:
    if (stored := int(mask.count_nonzero())) > capacity:
        raise ValueError(error_message(op, "mask", f"with at most {capacity} blocks", stored))


def check_operands(
    check: Checker,
    index: Tensor,
    integers: Sequence[int],
    **operands: tuple[Tensor, Sequence[str]],
) -> Layout[Tensor]:
    """Takes each operand with its dimensions, whose sizes it leaves in `check.sizes`."""
    if (
        len(integers) != len(Sizes._fields)
        or integers[0] not in (FORMAT, PADDED_FORMAT)
        or integers[1] not in BLOCKS
    ):
        raise check.error("sizes", "from a BlockLayout", list(integers))
    sizes = Sizes(*integers)
    check.sizes |= {
        "H": sizes.H,
        "nnz": sizes.blocks,
        "block": sizes.block,
        "rows": sizes.rows * sizes.block,
        "columns": sizes.columns * sizes.block,
        "length": sizes.length(),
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


def check_scale(check: Checker, scale: float | None) -> None:
    if scale is not None and not -math.inf < scale < math.inf:
        raise check.error("scale", "to be finite", scale)


def check_attention(
    check: Checker,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    integers: Sequence[int],
    scale: float | None,
    causal: bool,
) -> Attention[Tensor]:
    keys = "Z", "Hkv", "N", "D"
    operands = {"q": (q, ("Z", "Hq", "M", "D")), "k": (k, keys), "v": (v, keys)}
    layout = check_operands(check, index, integers, **operands)
    (Z, Hq, M, D), (_, Hkv, N, _), sizes = q.shape, k.shape, layout.sizes
    if is_known((D % 8 != 0) | (D < 8) | (D > MAX_HEAD_SIZE)):
        raise check.error(
            "q", f"with a head size that is a multiple of 8, up to {MAX_HEAD_SIZE}", D
        )
    if is_known(Hkv < 1) or is_known(Hq % Hkv != 0):
        raise check.error("q", f"with a multiple of Hkv={Hkv} heads", Hq)
    if is_known((sizes.H != 1) & (Hq != sizes.H)):
        raise check.error("the layout", f"with 1 or Hq={Hq} heads", sizes.H)
    for name, length, blocks in (("q", M, sizes.rows), ("k", N, sizes.columns)):
        if is_known(ceil_div(length, sizes.block) != blocks):
            expected = f"to end in the last of the layout's {blocks} blocks of {sizes.block}"
            raise check.error(name, expected, f"a length of {length}")
    check.within("Z * Hq * (M + N)", Z * Hq * (M + N), 0, MAX_SIZE)
    check_scale(check, scale)
    return Attention(q, k, v, layout, scale, causal)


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
