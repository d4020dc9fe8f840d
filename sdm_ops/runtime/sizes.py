"""Arithmetic on sizes, strides and addresses."""

import math

import torch
from torch import Tensor


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def leading_strides(x: Tensor) -> list[int]:
    """The strides that lead from one row to another."""
    return [stride for stride, n in zip(x.stride()[:-1], x.shape, strict=False) if n > 1]


def alignment(x: Tensor) -> int:
    """The most bytes, up to 16, that divide every row of `x` into aligned pieces."""
    steps = (x.shape[-1], *leading_strides(x))
    return math.gcd(16, x.data_ptr(), *(step * x.itemsize for step in steps))


def aligned_rows(x: Tensor) -> Tensor:
    """`x`, copied unless its rows can be read 16 bytes at a time."""
    suits = x.stride(-1) == 1 and alignment(x) == 16
    return x if suits else x.clone(memory_format=torch.contiguous_format)
