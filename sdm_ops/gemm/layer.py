"""A linear layer that multiplies in FP8."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..runtime.checks import E4M3, FLOATS, Checker
from ..runtime.sizes import ceil_div
from .inputs import BLOCK
from .ops import fp8_gemm, fp8_linear, fp8_quantize


class FP8Linear(nn.Linear):
    """An `nn.Linear`, with the same parameters, whose forward and gradients run in FP8.

    `from_quantized` makes one that keeps only FP8 weights, for serving.
    """

    weight_scale_inv: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if size % 16:
                raise ValueError(f"FP8Linear: expected {name} to be a multiple of 16, got {size}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.register_buffer("weight_scale_inv", None)

    @classmethod
    def from_quantized(
        cls, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None = None
    ) -> Self:
        """Shares a checkpoint's e4m3 `weight [N, K]`, to be multiplied by a scale for each
        128 x 128. It has no gradient, and casting the module leaves the weight and scales alone."""
        check = Checker("FP8Linear.from_quantized", weight.device)
        check.tensor("weight", weight, "NK", [E4M3])
        blocks = {f"ceil({dim}/128)": ceil_div(check.sizes[dim], BLOCK) for dim in "NK"}
        check.sizes |= blocks
        types = (*FLOATS, torch.float8_e8m0fnu)
        check.tensor("weight_scale_inv", weight_scale_inv, list(blocks), types)
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        layer.weight_scale_inv = weight_scale_inv.detach().float()
        if bias is not None:
            check.tensor("bias", bias, "N", FLOATS)
            layer.bias = nn.Parameter(bias, requires_grad=False)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        x, kind = input, input.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            x = x.to(torch.get_autocast_dtype(kind))
        if self.weight_scale_inv is None:
            return fp8_linear(x, self.weight, self.bias)
        data, scale = fp8_quantize(torch.atleast_2d(x).flatten(0, -2))
        y = fp8_gemm(data, scale, self.weight, self.weight_scale_inv, self.bias, x.dtype)
        return y.view(*x.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.half()` and its like would otherwise widen the FP8 weight and round its scales."""

        def keep_type(t: Tensor) -> Tensor:
            if self.weight_scale_inv is None or t is self.bias:
                return fn(t)
            probe = fn(t.new_empty(0))
            return fn(t) if probe.dtype == t.dtype else t.to(probe.device)

        return super()._apply(keep_type, recurse)
