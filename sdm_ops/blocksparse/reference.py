"""The block-sparse ops in plain PyTorch: what CPU tensors run."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .index import tables
from .inputs import Layout

_ELEMENTS_AT_ONCE = 2**24  # gathered from a dense operand
_LOWEST_SCORE = -3.4e38  # minus infinity less itself would be NaN


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _places(layout: Layout[Tensor]) -> Tensor:
    """The heads, rows and columns of the stored blocks."""
    found = tables(*layout)
    return found["places"][: int(found["row_starts"][-1])].T.long()


def _in_use(out: Tensor, layout: Layout[Tensor], *others: Tensor) -> list[Tensor]:
    """The blocks that are. It zeroes the rest of `out`."""
    count = _places(layout).shape[1]
    out[:, count:] = 0
    return [x[:, :count] for x in (out, *others)]


def _batches(layout: Layout[Tensor], size: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of stored blocks that each need `size` elements, and their places."""
    places, count = _places(layout), max(1, _ELEMENTS_AT_ONCE // max(size, 1))
    for first in range(0, places.shape[1], count):
        run = slice(first, min(first + count, places.shape[1]))
        yield run, places[:, run]


def sdd(out: Tensor, a: Tensor, b: Tensor, layout: Layout[Tensor]) -> None:
    (out,) = _in_use(out, layout)
    a, b = (_widened(x).unflatten(2, (-1, layout.sizes.block)) for x in (a, b.mT))
    for run, (head, row, column) in _batches(layout, a[:, 0, 0].numel()):
        out[:, run] = a[:, head, row] @ b[:, head, column].mT


def dsd(out: Tensor, values: Tensor, b: Tensor, layout: Layout[Tensor], transpose: bool) -> None:
    Z, H, rows, N = out.shape
    block = layout.sizes.block
    b = _widened(b).unflatten(2, (b.shape[2] // block, block))
    total = b.new_zeros(Z, H * rows // block, block, N)
    for run, (head, row, column) in _batches(layout, Z * block * N):
        blocks = _widened(values[:, run])
        if transpose:
            blocks, row, column = blocks.mT, column, row
        total.index_add_(1, head * (rows // block) + row, blocks @ b[:, head, column])
    out.copy_(total.view(out.shape))


def _hidden(layout: Layout[Tensor], causal: bool) -> Tensor:
    within = torch.arange(layout.sizes.block, device=layout.flat.device)
    _, row, column = _places(layout)[..., None, None] * layout.sizes.block
    return (column + within > row + within[:, None]) & causal


def _along_rows(x: Tensor, layout: Layout[Tensor], reduce: str) -> Tensor:
    """Reduces each row over the stored blocks, giving the result back to each of them."""
    head, row, _ = _places(layout)
    block_row = head * layout.sizes.rows + row
    x = getattr(x, reduce)(-1)
    rows = x.new_zeros(len(x), layout.sizes.H * layout.sizes.rows, x.shape[-1])
    rows.scatter_reduce_(1, block_row[:, None].expand_as(x), x, reduce, include_self=False)
    return rows[:, block_row, :, None]


def softmax(y: Tensor, x: Tensor, layout: Layout[Tensor], scale: float, causal: bool) -> None:
    hidden, (y, x) = _hidden(layout, causal), _in_use(y, layout, x)
    scores = (_widened(x) * scale).masked_fill(hidden, -torch.inf)
    weights = (scores - _along_rows(scores, layout, "amax").clamp(min=_LOWEST_SCORE)).exp()
    total = _along_rows(weights, layout, "sum")
    y.copy_((weights / total).masked_fill(hidden | (total == 0), 0))


def softmax_backward(
    dx: Tensor, y: Tensor, dy: Tensor, layout: Layout[Tensor], scale: float, causal: bool
) -> None:
    dx, y, dy = _in_use(dx, layout, y, dy)
    hidden, y = _hidden(layout, causal), _widened(y)
    mean = _along_rows((y * dy).masked_fill(hidden, 0), layout, "sum")
    dx.copy_((scale * y * (dy - mean)).masked_fill(hidden, 0))
