"""A linear layer that multiplies in FP8."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..runtime.checks import Checker
from ..runtime.dtypes import E4M3, FLOATS
from .inputs import ROW_MULTIPLE, name_block_counts
from .linear_ops import _quantize_fp8_gemm, fp8_linear


class FP8Linear(nn.Linear):
    """An `nn.Linear`, with the same parameters, whose forward and gradients multiply in FP8.

    It follows autocast. `from_quantized` makes a frozen one, which keeps only FP8 weights.

    Args:
        in_features: A multiple of 16.
        out_features: A multiple of 16.
        bias: Whether to add a bias.
        device: As for `nn.Linear`.
        dtype: That of the parameters: bfloat16, float16 or float32.

    Raises:
        ValueError: If a size is not a multiple of 16.

    Example:
        >>> FP8Linear(256, 64)(torch.randn(3, 256)).shape
        torch.Size([3, 64])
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
            if size % ROW_MULTIPLE:
                raise ValueError(f"FP8Linear: expected {name} to be a multiple of 16, got {size}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.register_buffer("weight_scale_inv", None)

    @classmethod
    def from_quantized(
        cls, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None = None
    ) -> Self:
        """A frozen layer that shares a checkpoint's FP8 weight.

        It has a gradient for its input, so adapters train over it. Casting it leaves the weight
        and the scales as they are.

        Args:
            weight: `[N, K]`, e4m3.
            weight_scale_inv: `[ceil(N / 128), ceil(K / 128)]`, of any float dtype. Despite its
                name, which is Hugging Face's, it multiplies the weight.
            bias: `[N]`.

        Raises:
            ValueError: For a wrong shape or device.
            TypeError: For a wrong dtype.

        Example:
            >>> layer = FP8Linear.from_quantized(*fp8_quantize(torch.ones(16, 32), 128))
            >>> layer.weight.dtype
            torch.float8_e4m3fn
        """
        check = Checker("FP8Linear.from_quantized", weight.device)
        check.tensor("weight", weight, "NK", (E4M3,))
        name_block_counts(check)
        scale_types = (*FLOATS, torch.float8_e8m0fnu)
        check.tensor(
            "weight_scale_inv", weight_scale_inv, ("ceil(N/128)", "ceil(K/128)"), scale_types
        )
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        layer.weight_scale_inv = weight_scale_inv.detach().float()
        if bias is not None:
            check.tensor("bias", bias, "N", FLOATS)
            layer.bias = nn.Parameter(bias, requires_grad=False)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        """`input @ weight.T + bias`, from `[..., in_features]` to `[..., out_features]`."""
        device_type = input.device.type
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            input = input.to(torch.get_autocast_dtype(device_type))
        scale = self.weight_scale_inv
        if scale is None:
            return fp8_linear(input, self.weight, self.bias)
        return _quantize_fp8_gemm(input, self.weight, scale, self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.half()` and its like would otherwise widen the FP8 weight and round its scales."""

        def keep_dtype(tensor: Tensor) -> Tensor:
            if self.weight_scale_inv is None or tensor is self.bias:
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(keep_dtype, recurse)
