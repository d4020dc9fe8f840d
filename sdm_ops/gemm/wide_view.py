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
    scale: Tensor | None = None  # the layer's, if this is the whole weight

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

    def mul_(self, factor: Any) -> Tensor:  # type: ignore[override]
        """RWKV rescales its weights, and the scales can take a positive factor exactly."""
        if self.scale is None or not (isinstance(factor, int | float) and factor > 0):
            self.refuse_write()
        self.scale.mul_(factor)
        return self

    def div_(self, divisor: Any) -> Tensor:  # type: ignore[override]
        return self.mul_(1 / divisor)

    data = property(lambda self: self, refuse_write)  # type: ignore[assignment]

    def tolist(self) -> Any:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)


def wide_view(weight: Tensor, scale: Tensor, like: Tensor) -> Tensor:
    """With the dtype of `like`."""

    def compute() -> Tensor:
        return dequantize(weight.detach(), scale, torch.float32).to(like.dtype)

    if torch.compiler.is_compiling():
        return compute()
    view = WideView(weight.shape, like, compute)
    view.scale = scale
    return view
