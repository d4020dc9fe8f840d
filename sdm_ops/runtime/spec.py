"""`TensorSpec`: a tensor as a plan knows it, with everything but its memory."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

# Kernels move at most this many bytes at once, so no plan depends on more of an address.
MAX_ALIGNMENT = 16


@dataclasses.dataclass(slots=True, unsafe_hash=True, repr=False)
class TensorSpec:
    """A view into one of a plan's numbered buffers. Never change one.

    Its methods mean what `Tensor`'s do, so one check serves both. Meta tensors would do as well,
    but each view of one costs as much as a launch.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int  # the buffer's address, modulo MAX_ALIGNMENT
    buffer: int
    offset: int = 0  # in bytes, from the buffer's address

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        place = f"%{self.buffer}+{self.offset}" if self.offset else f"%{self.buffer}"
        return f"{place}:{dtype}{list(self.shape)}"

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def storage_offset(self) -> int:
        """From the last aligned address, which is all that a plan knows."""
        return (self.misalignment + self.offset) // self.dtype.itemsize

    def data_ptr(self) -> int:
        """A made-up address, as aligned as the real one, and equal only where that is."""
        return (self.buffer << 64) + self.misalignment + self.offset

    def is_contiguous(self) -> bool:
        expected, dim = 1, len(self.shape)
        for size in self.shape[::-1]:
            dim -= 1
            if size > 1 and self.strides[dim] != expected:
                return 0 in self.shape
            expected *= size
        return True

    def leading_strides(self) -> list[int]:
        """The strides that lead from one row to another."""
        return [s for s, size in zip(self.strides[:-1], self.shape, strict=False) if size > 1]

    def alignment(self) -> int:
        """The most bytes, up to MAX_ALIGNMENT, that divide every row into aligned pieces."""
        strides = self.leading_strides() if 1 in self.shape else self.strides[:-1]
        step = math.gcd(self.shape[-1], *strides) * self.dtype.itemsize
        return math.gcd(MAX_ALIGNMENT, self.misalignment + self.offset, step)

    def as_strided(
        self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0
    ) -> "TensorSpec":
        """Unlike a tensor's, `offset` counts elements from this view's first."""
        offset = self.offset + offset * self.dtype.itemsize
        return TensorSpec(
            shape, strides, self.dtype, self.device, self.misalignment, self.buffer, offset
        )

    def __getitem__(self, index: Any) -> "TensorSpec":
        """Takes integers, slices, `None` and one `...`."""
        if index is None:
            return self.as_strided((1, *self.shape), (0, *self.strides))
        index = index if isinstance(index, tuple) else (index,)
        shape: list[int] = []
        strides: list[int] = []
        offset = dim = 0
        for item in index:
            if item is None:
                shape.append(1)
                strides.append(0)
            elif item is ...:
                end = dim + len(self.shape) - (len(index) - 1 - index.count(None))
                shape += self.shape[dim:end]
                strides += self.strides[dim:end]
                dim = end
            else:
                chosen = range(self.shape[dim])[item]
                if isinstance(chosen, range):
                    shape.append(len(chosen))
                    strides.append(self.strides[dim] * chosen.step)
                    chosen = chosen.start
                offset += chosen * self.strides[dim]
                dim += 1
        return self.as_strided((*shape, *self.shape[dim:]), (*strides, *self.strides[dim:]), offset)

    def permute(self, *order: int) -> "TensorSpec":
        shape = tuple([self.shape[dim] for dim in order])
        return self.as_strided(shape, tuple([self.strides[dim] for dim in order]))

    @property
    def mT(self) -> "TensorSpec":
        return self.permute(*range(len(self.shape) - 2), -1, -2)

    def expand(self, *shape: int) -> "TensorSpec":
        added = len(shape) - len(self.shape)
        strides = [0] * len(shape)
        for dim, size in enumerate(self.shape):
            if size == shape[added + dim]:
                strides[added + dim] = self.strides[dim]
        return self.as_strided(shape, tuple(strides))

    def try_view(self, shape: Sequence[int]) -> "TensorSpec | None":
        """The same elements in another shape, or None if that takes a copy."""
        if shape == self.shape:
            return self
        if shape == (1, *self.shape):
            return self[None]
        # From the innermost dimension out, `left` elements at `stride` are still to be given out.
        old = list(zip(self.shape, self.strides, strict=True)) if self.numel() else []
        strides = []
        left, stride = 1, 1
        for size in reversed(shape):
            while size and left % size and old:
                old_size, old_stride = old.pop()
                if left == 1:
                    stride = old_stride
                elif old_size > 1 and old_stride != left * stride:
                    return None
                left *= old_size
            strides.append(stride)
            left, stride = max(left // max(size, 1), 1), stride * max(size, 1)
        return self.as_strided(tuple(shape), tuple(strides[::-1]))

    def view(self, *shape: int) -> "TensorSpec":
        viewed = self.try_view(shape)
        assert viewed is not None and viewed.numel() == self.numel(), (self, self.strides, shape)
        return viewed

    def bitcast(self, dtype: torch.dtype) -> "TensorSpec":
        """`Tensor.view(dtype)`, for a type of the same size."""
        assert dtype.itemsize == self.itemsize
        return dataclasses.replace(self, dtype=dtype)

    def unflatten(self, dim: int, sizes: tuple[int, ...]) -> "TensorSpec":
        return self.view(*self.shape[:dim], *sizes, *self.shape[dim:][1:])


# For the records of arguments that references and planners share.
TensorLike = TypeVar("TensorLike", bound=Tensor | TensorSpec)


def dtype_or(x: TensorSpec | None, default: torch.dtype) -> torch.dtype:
    """A kernel's Config needs a type even for an argument that is absent."""
    return default if x is None else x.dtype
