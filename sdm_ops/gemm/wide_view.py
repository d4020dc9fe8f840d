"""The weight of a frozen FP8 layer, as code that was written for `nn.Linear` expects to read it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..runtime.torch_internals import LazyTensor
from .reference import dequantize


class WideView(LazyTensor):
    """It is dequantised only when an op reads it, so its dtype and shape cost nothing."""

    _compute: Callable[[], Tensor]

    def __new__(cls, shape: torch.Size, like: Tensor, compute: Callable[[], Tensor]) -> "WideView":
        view = cls.of_shape(shape, like)
        view._compute = compute
        return view

    def compute(self) -> Tensor:
        return self._compute()

    @classmethod
    def as_view(cls, computed: Tensor) -> Tensor:
        return cls(computed.shape, computed, computed.contiguous)

    def refuse_write(self, *_: Any) -> NoReturn:
        raise ValueError(
            "FP8Linear: a frozen layer's weight cannot be written, since FP8 would round a small "
            "change away. Edit it, or merge an adapter, before use_fp8_linear."
        )

    data = property(lambda self: self, refuse_write)  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)


def wide_view(weight: Tensor, scale: Tensor, like: Tensor) -> Tensor:
    """With the dtype of `like`."""

    def compute() -> Tensor:
        return dequantize(weight.detach(), scale, torch.float32).to(like.dtype)

    return compute() if torch.compiler.is_compiling() else WideView(weight.shape, like, compute)
