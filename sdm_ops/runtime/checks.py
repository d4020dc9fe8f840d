"""Checks of shapes, dtypes and strides. Messages name the op, the argument and the fault."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .backend import uses_kernels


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
        self.dtype(name, x.dtype, dtypes)
        if dims is not None and not self._matches(dims, x.shape):
            known = ", ".join(f"{d}={self.sizes[d]}" if d in self.sizes else d for d in dims)
            raise self.error(name, f"of shape [{known}]", list(x.shape))

    def _matches(self, dims: Sequence[str], shape: Sequence[int]) -> bool:
        if len(dims) != len(shape):
            return False
        for dim, size in zip(dims, shape, strict=True):
            expected = self.sizes.setdefault(dim, size)
            if expected is not size and is_known(expected != size):
                return False
        return True

    def dtype(self, name: str, got: torch.dtype, dtypes: Sequence[torch.dtype]) -> None:
        """No kernel takes float64."""
        if got not in dtypes or (got is torch.float64 and self.uses_kernels):
            allowed = [str(t) for t in dtypes if t != torch.float64 or not self.uses_kernels]
            expected = f"on {self.device.type} to be {' or '.join(allowed)}"
            raise TypeError(error_message(self.op, name, expected, got))

    def within(self, name: str, value: int, low: int, high: int) -> None:
        if is_known((value < low) | (value > high)):
            raise self.error(name, f"from {low} to {high}", value)

    def writable(self, name: str, x: Tensor, by_rows: bool = True) -> None:
        """Refuses a tensor that kernels could not update in place, `by_rows` or by elements."""
        shape, strides = x.shape, x.stride()
        if _is_symbolic(x) or 0 in shape:
            return
        reach = 1
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and stride < reach:
                raise self.error(name, "with no overlap", f"strides {strides}")
            reach += (size - 1) * stride
        if by_rows and shape[-1] > 1 and strides[-1] != 1:
            raise self.error(name, "with a last stride of 1", f"strides {strides}")

    def aligned(self, name: str, x: Tensor, count: int) -> None:
        """Refuses a tensor that kernels could not move `count` elements at a time.

        In a plan, `storage_offset` follows the real address, whatever the tensor's storage is.
        """
        shape, strides = x.shape, x.stride()
        if _is_symbolic(x) or 0 in shape:
            return
        start = int(x.storage_offset()) % count
        odd_strides = [s for s, n in zip(strides[:-1], shape, strict=False) if s % count and n > 1]
        if start or odd_strides or strides[-1] != 1:
            expected = f"with a last stride of 1, and rows that start at multiples of {count}"
            raise self.error(name, expected, f"strides {strides} from {start} past one")


def _is_symbolic(x: Tensor) -> bool:
    if not isinstance(x, Tensor):
        return False
    return any(isinstance(n, torch.SymInt) for n in (*x.shape, *x.stride(), x.storage_offset()))
