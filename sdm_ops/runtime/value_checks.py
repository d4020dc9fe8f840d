"""Checks of index values. They read the tensors, so on a GPU they synchronise."""

import torch
from torch import Tensor

from .checks import error_message


def check_entries(op: str, name: str, x: Tensor, bad: Tensor, expected: str) -> None:
    """Raises for the first entry of `x` that is `bad`."""
    if bad.any():
        at = bad.nonzero()[0].tolist()
        raise ValueError(error_message(op, f"{name}{at}", expected, x[tuple(at)].item()))


def check_offsets(op: str, name: str, x: Tensor, dim: str, size: int) -> None:
    """Raises unless `x` rises from 0 to at most `size`."""
    bad = (x.diff(prepend=x[:1]) < 0) | (x > size)
    bad[0] |= x[0] != 0
    check_entries(op, name, x, bad, f"to rise from 0 to at most {dim}={size}")


def covered(starts: Tensor, ends: Tensor, size: int) -> Tensor:
    """Marks each of `size` places that lies in some range."""
    edges = torch.bincount(starts, minlength=size + 1) - torch.bincount(ends, minlength=size + 1)
    return edges.cumsum(0)[:size] > 0
