"""The block-sparse ops in plain PyTorch: what CPU tensors run."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .index import Index

_GATHERED = 2**24  # elements of a dense operand held at once


def _work(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _batches(index: Index, size: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of stored blocks that each need `size` elements, and their places."""
    count = max(1, _GATHERED // max(size, 1))
    for first in range(0, index.sizes.blocks, count):
        yield slice(first, first + count), index.places[first : first + count].T.long()


def sample(out: Tensor, a: Tensor, b: Tensor, index: Index) -> None:
    """`out` gets the stored blocks of `a @ b.mT`."""
    a, b = (_work(x).unflatten(2, (-1, index.sizes.block)) for x in (a, b))
    for run, (head, row, column) in _batches(index, a[:, 0, 0].numel()):
        out[:, run] = a[:, head, row] @ b[:, head, column].mT


def multiply(out: Tensor, values: Tensor, dense: Tensor, index: Index, transpose: bool) -> None:
    """`out` gets the sparse matrix, or its transpose, times `dense`."""
    (Z, H, lines, N), block = out.shape, index.sizes.block
    dense = _work(dense).unflatten(2, (dense.shape[2] // block, block))
    total = dense.new_zeros(Z, H * lines // block, block, N)
    for run, (head, row, column) in _batches(index, Z * block * N):
        blocks = _work(values[:, run])
        if transpose:
            blocks, row, column = blocks.mT, column, row
        total.index_add_(1, head * (lines // block) + row, blocks @ dense[:, head, column])
    out.copy_(total.view(out.shape))


def _hidden(index: Index, causal: bool) -> Tensor:
    within = torch.arange(index.sizes.block, device=index.places.device)
    _, row, column = index.places.T[..., None, None] * index.sizes.block
    return (column + within > row + within[:, None]) & causal


def _along_rows(x: Tensor, index: Index, reduce: str) -> Tensor:
    """Reduces each line over the stored blocks, giving the result back to each of them."""
    row = index.places[:, 0].long() * index.sizes.rows + index.places[:, 1]
    x = getattr(x, reduce)(-1)
    lines = x.new_zeros(len(x), len(index.starts), x.shape[-1])
    lines.scatter_reduce_(1, row[:, None].expand_as(x), x, reduce, include_self=False)
    return lines[:, row, :, None]


def softmax(y: Tensor, x: Tensor, index: Index, scale: float, causal: bool) -> None:
    hidden = _hidden(index, causal)
    scores = (_work(x) * scale).masked_fill(hidden, -torch.inf)
    weights = (scores - _along_rows(scores, index, "amax").clamp(min=-3.4e38)).exp()
    total = _along_rows(weights, index, "sum")
    y.copy_((weights / total).masked_fill(hidden | (total == 0), 0))


def softmax_backward(
    dx: Tensor, y: Tensor, dy: Tensor, index: Index, scale: float, causal: bool
) -> None:
    hidden, y = _hidden(index, causal), _work(y)
    mean = _along_rows((y * dy).masked_fill(hidden, 0), index, "sum")
    dx.copy_((scale * y * (dy - mean)).masked_fill(hidden, 0))
