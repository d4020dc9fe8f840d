"""Checks of shapes, dtypes and strides. Messages name the op, the argument and the fault."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .backend import uses_kernels
from .spec import TensorSpec


def is_known(condition: Any) -> bool:
    """Whether `condition` holds, for every value of any symbolic sizes in it.

    A check on a traced size would become a guard, which a data-dependent size cannot give. The real
    call checks it anyway.
    """
    if condition is True or condition is False:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports SymPy

    return statically_known_true(condition)


def error_message(op: str, name: str, expected: str, got: object) -> str:
    return f"{op}: expected {name} {expected}, got {got}"


class Checker:
    """Checks the arguments of one call. A named dimension takes the first size seen for it."""

    def __init__(self, op: str, device: torch.device, kernels: bool | None = None) -> None:
        self.op = op
        self.device = device
        self.uses_kernels = uses_kernels(device) if kernels is None else kernels
        self.sizes: dict[str, int] = {}

    def error(self, name: str, expected: str, got: object) -> ValueError:
        return ValueError(error_message(self.op, name, expected, got))

    def tensor(
        self, name: str, x: Tensor, dims: Sequence[str] | None, dtypes: Sequence[torch.dtype]
    ) -> None:
        """`dims` names each dimension, or is None for any shape."""
        if x.device != self.device:
            raise self.error(name, f"on {self.device}", x.device)
        if x.dtype not in dtypes or x.dtype is torch.float64:
            self.dtype(name, x.dtype, dtypes)
        if dims is None:
            return
        shape, sizes = x.shape, self.sizes
        if len(dims) != len(shape):
            raise self._shape_error(name, dims, shape)
        for i, dim in enumerate(dims):
            if dim not in sizes:
                sizes[dim] = shape[i]
            elif (differs := sizes[dim] != shape[i]) is not False and is_known(differs):
                raise self._shape_error(name, dims, shape)

    def _shape_error(self, name: str, dims: Sequence[str], shape: Sequence[int]) -> ValueError:
        known = ", ".join(f"{d}={self.sizes[d]}" if d in self.sizes else d for d in dims)
        return self.error(name, f"of shape [{known}]", list(shape))

    def dtype(self, name: str, got: torch.dtype, dtypes: Sequence[torch.dtype]) -> None:
        """No kernel takes float64."""
        if got not in dtypes or (got is torch.float64 and self.uses_kernels):
            allowed = [str(t) for t in dtypes if t != torch.float64 or not self.uses_kernels]
            expected = f"on {self.device.type} to be {' or '.join(allowed)}"
            raise TypeError(error_message(self.op, name, expected, got))

    def within(self, name: str, value: int, low: int, high: int) -> None:
        if (outside := (value < low) | (value > high)) is not False and is_known(outside):
            raise self.error(name, f"from {low} to {high}", value)

    def writable(self, name: str, x: Tensor, by_rows: bool = True) -> None:
        """Refuses a tensor that kernels could not update in place, `by_rows` or by elements."""
        shape, strides = x.shape, x.stride()
        if _is_symbolic(x) or x.is_contiguous():
            return
        reach = 1
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and stride < reach:
                raise self.error(name, "with no overlap", f"strides {strides}")
            reach += (size - 1) * stride
        if by_rows and shape[-1] > 1 and strides[-1] != 1:
            raise self.error(name, "with a last stride of 1", f"strides {strides}")

    def contiguous(self, name: str, x: Tensor) -> None:
        if not _is_symbolic(x) and not x.is_contiguous():
            raise self.error(name, "to be contiguous", f"strides {x.stride()}")

    def aligned(self, name: str, x: Tensor, count: int) -> None:
        """Refuses a tensor that kernels could not move `count` elements at a time.

        In a plan, `storage_offset` follows the real address, whatever the tensor's storage is.
        """
        shape, strides = x.shape, x.stride()
        if _is_symbolic(x) or 0 in shape:
            return
        start = int(x.storage_offset()) % count
        odd_strides = math.gcd(*strides[:-1]) % count and any(
            stride % count and size > 1 for stride, size in zip(strides[:-1], shape, strict=False)
        )
        if start or odd_strides or strides[-1] != 1:
            expected = f"with a last stride of 1, and rows that start at multiples of {count}"
            raise self.error(name, expected, f"strides {strides} from {start} past one")


def _is_symbolic(x: Any) -> bool:
    if type(x) is TensorSpec:
        return False
    return any(isinstance(n, torch.SymInt) for n in (*x.shape, *x.stride(), x.storage_offset()))
