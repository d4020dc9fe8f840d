"""Arithmetic on sizes and strides."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

_Size = TypeVar("_Size", int, Tensor)


def ceil_div(a: _Size, b: _Size | int) -> _Size:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Those of a tensor with no gaps, whose dimensions lie in `order` from the outermost."""
    strides = [0] * len(shape)
    stride = 1
    for dim in order[::-1] if order else range(len(shape) - 1, -1, -1):
        strides[dim] = stride
        stride *= shape[dim] or 1
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    elements = 1
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return 0
        elements += (size - 1) * stride
    return elements
