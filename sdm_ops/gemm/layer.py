"""A linear layer that multiplies in FP8."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..common.fusing import fusable
from ..runtime.checks import Checker
from ..runtime.dtypes import E4M3, FLOATS
from ..runtime.sizes import ceil_div
from .inputs import BLOCK, ROW_MULTIPLE, name_block_counts
from .linear_ops import _quantize_fp8_gemm, fp8_linear
from .ops import fp8_quantize
from .reference import dequantize
from .wide_view import wide_view


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """As `fp8_linear` does on each call."""
    return fp8_quantize(weight.detach(), BLOCK)


def _holds_e4m3_values(weight: Tensor) -> bool:
    """A checkpoint may have been cast as a whole, its FP8 weights too."""
    if weight.dtype == E4M3 or weight.is_meta:
        return True
    return torch.equal(weight.to(E4M3).to(weight.dtype), weight)


@fusable
class FP8Linear(nn.Linear):
    """An `nn.Linear`, with the same parameters, whose forward and gradients multiply in FP8.

    It follows autocast. `from_quantized` makes a frozen one, which keeps only FP8 weights. Either
    kind loads the other's state dict, or an `nn.Linear`'s, by quantising or dequantising it.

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
    _weight_name = "weight"
    # A checkpoint in shards may bring a quantised weight and its scales in two calls.
    _lacks_scales = False
    _has_scales_ahead = False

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
        weight, scale = self.operands()
        if scale is None:
            return fp8_linear(input, weight, self.bias)
        return _quantize_fp8_gemm(input, weight, scale, self.bias)

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight as it is stored, and its scales if it is quantised."""
        if self._lacks_scales:
            raise RuntimeError("FP8Linear: its FP8 weight was loaded without a weight_scale_inv")
        return getattr(self, self._weight_name), self.weight_scale_inv

    def read_weight_as(self, dtype: torch.dtype) -> Self:
        """Makes a frozen layer's `.weight` a read-only view, with the scales applied.

        `use_fp8_linear` does this, since a model may read a weight in place of calling its layer.
        The FP8 parameter becomes `fp8_weight`, and keeps the name `weight` in a state dict.
        """
        weight = self.weight
        del self.weight
        self._weight_name, self.fp8_weight = "fp8_weight", weight
        self.register_buffer("like_weight", weight.new_empty(0, dtype=dtype), persistent=False)
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and self._weight_name != "weight":
            assert self.weight_scale_inv is not None
            return wide_view(self.fp8_weight, self.weight_scale_inv, self.like_weight)
        return nn.Module.__getattr__(self, name)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *others)
        destination[f"{prefix}weight"] = destination.pop(prefix + self._weight_name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """PyTorch would cast a weight between FP8 and a wider dtype, and leave its scales out."""
        keys = f"{prefix}weight", f"{prefix}weight_scale_inv"
        errors: list[str] = others[-1]
        try:
            converted = self._converted(*(state_dict.pop(key, None) for key in keys))
        except ValueError as error:
            errors.append(f"While loading {keys[0]}: {error}")
            return
        keys = prefix + self._weight_name, keys[1]
        state_dict |= {key: x for key, x in zip(keys, converted, strict=True) if x is not None}
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _converted(
        self, weight: Tensor | None, scale: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """A state dict's weight and scales, either of which may be absent, in this layer's form."""
        frozen = self.weight_scale_inv is not None
        if weight is not None and weight.shape != self.weight.shape:
            raise ValueError(f"size mismatch: expected {self.weight.shape}, got {weight.shape}")
        if weight is not None and weight.itemsize == 1 and weight.dtype != E4M3:
            raise ValueError(f"expected a quantised weight in {E4M3}, got {weight.dtype}")
        blocks = torch.Size(ceil_div(size, BLOCK) for size in self.weight.shape)
        if scale is not None and scale.shape != blocks:
            raise ValueError(f"size mismatch: expected scales of {blocks}, got {scale.shape}")

        if weight is None:
            if frozen and scale is not None:
                self._has_scales_ahead, self._lacks_scales = not self._lacks_scales, False
            return None, scale if scale is None else scale.float()
        if scale is None and weight.dtype == E4M3:
            if not frozen:
                raise ValueError("expected an FP8 weight to come with its weight_scale_inv")
            self._lacks_scales, self._has_scales_ahead = not self._has_scales_ahead, False
            return weight, None

        self._lacks_scales = self._has_scales_ahead = False
        if scale is None or not _holds_e4m3_values(weight):
            return quantize_weight(weight) if frozen else (weight, None)
        if frozen:
            return weight.to(E4M3), scale.float()
        return dequantize(weight, scale.float(), torch.float32).to(self.weight.dtype), None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.half()` and its like would otherwise widen the FP8 weight and round its scales."""

        def keep_dtype(tensor: Tensor) -> Tensor:
            if self.weight_scale_inv is None or tensor is self.bias or not tensor.numel():
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(keep_dtype, recurse)
