"""Argument checks whose messages name the op, the argument, what was expected and what came."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .sizes import leading_strides

E4M3 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


_reference_only = False


@contextlib.contextmanager
def reference_ops() -> Iterator[None]:
    """Makes every thread run the references on CUDA tensors too, to check the kernels by them."""
    global _reference_only
    before, _reference_only = _reference_only, True
    try:
        yield
    finally:
        _reference_only = before


def uses_kernels(tensor: Tensor) -> bool:
    """Whether an op on this tensor runs the kernels, and not the plain PyTorch reference."""
    return tensor.is_cuda and not _reference_only


def checks_values(tensor: Tensor) -> bool:
    """Whether an op looks at index values on the host, which makes a GPU synchronise."""
    return not uses_kernels(tensor) or os.environ.get("SDM_OPS_CHECK") == "1"


def covered(starts: Tensor, ends: Tensor, size: int) -> Tensor:
    """Marks each of `size` places that lies in some range."""
    edges = torch.bincount(starts, minlength=size + 1) - torch.bincount(ends, minlength=size + 1)
    return edges.cumsum(0)[:size] > 0


class Checker:
    """Checks the arguments of one call. A named dimension takes the first size seen for it."""

    def __init__(self, op: str, device: torch.device) -> None:
        self.op, self.device = op, device
        self.sizes: dict[str, int] = {}

    def error(self, name: str, expected: str, got: object) -> str:
        return f"{self.op}: expected {name} {expected}, got {got}"

    def tensor(
        self, name: str, x: Tensor, dims: Sequence[str] | None, dtypes: Sequence[torch.dtype]
    ) -> None:
        if x.device != self.device:
            raise ValueError(self.error(name, f"on {self.device}", x.device))
        self.dtype(name, x.dtype, dtypes, x)
        if dims is not None and (
            x.dim() != len(dims)
            or any(self.sizes.setdefault(d, n) != n for d, n in zip(dims, x.shape, strict=True))
        ):
            known = ", ".join(f"{d}={self.sizes[d]}" if d in self.sizes else d for d in dims)
            raise ValueError(self.error(name, f"of shape [{known}]", list(x.shape)))

    def dtype(self, name: str, got: torch.dtype, dtypes: Sequence[torch.dtype], x: Tensor) -> None:
        """float64 counts only where `x` runs no kernel."""
        allowed = [t for t in dtypes if t != torch.float64 or not uses_kernels(x)]
        if got not in allowed:
            expected = f"on {x.device.type} to be {' or '.join(map(str, allowed))}"
            raise TypeError(self.error(name, expected, got))

    def within(self, name: str, value: int, low: int, high: int) -> None:
        if not low <= value <= high:
            raise ValueError(self.error(name, f"from {low} to {high}", value))

    def writable(self, name: str, x: Tensor) -> None:
        """Refuses a tensor that kernels could not update in place, row by row."""
        reach = 1
        if x.numel() == 0:
            return
        for size, stride in sorted(zip(x.shape, x.stride(), strict=True), key=lambda d: d[1]):
            if size > 1 and stride < reach:
                raise ValueError(self.error(name, "with no overlap", f"strides {x.stride()}"))
            reach += (size - 1) * stride
        if x.shape[-1] > 1 and x.stride(-1) != 1:
            raise ValueError(self.error(name, "with a last stride of 1", f"strides {x.stride()}"))

    def aligned(self, name: str, x: Tensor, count: int) -> None:
        """Refuses a tensor that kernels could not move `count` elements at a time."""
        steps = (x.storage_offset(), *leading_strides(x))
        if x.numel() and (x.stride(-1) != 1 or any(step % count for step in steps)):
            expected = f"with a last stride of 1, and rows that start at multiples of {count}"
            got = f"strides {x.stride()} from offset {x.storage_offset()}"
            raise ValueError(self.error(name, expected, got))

    def offsets(self, name: str, x: Tensor, dim: str, size: int) -> None:
        """Raises unless `x` rises from 0 to at most `size`."""
        bad = (x.diff(prepend=x[:1]) < 0) | (x > size)
        bad[0] |= x[0] != 0
        self.entries(name, x, bad, f"to rise from 0 to at most {dim}={size}")

    def entries(self, name: str, x: Tensor, bad: Tensor, expected: str) -> None:
        """Raises for the first entry of `x` that is `bad`."""
        if bad.any():
            at = bad.nonzero()[0].tolist()
            raise ValueError(self.error(f"{name}{at}", expected, x[tuple(at)].item()))
