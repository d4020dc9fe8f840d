"""A linear layer with the norm or SwiGLU before it and the residual after it, fused for serving."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.linear import has_constant_weight
from ..gemm.layer import FP8Linear
from ..gemm.linear_ops import fused_linear
from ..runtime.torch_internals import is_plain


def _can_fuse(layer: nn.Linear, x: Tensor, norm: nn.RMSNorm | None, is_gated: bool) -> bool:
    if torch.is_grad_enabled() or x.is_meta or torch.is_autocast_enabled(x.device.type):
        return False
    if norm is not None and not is_plain(norm, nn.RMSNorm):
        return False
    if is_plain(layer, FP8Linear):
        return layer.weight_scale_inv is not None
    # No kernel of ours has SwiGLU before a 16-bit weight, and Inductor can fuse it.
    return is_plain(layer, nn.Linear) and layer.weight.dtype == x.dtype and not is_gated


def apply_linear(
    layer: nn.Linear,
    x: Tensor,
    norm: nn.RMSNorm | None = None,
    up: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + layer(h)`, where `h` is `x`, `norm(x)` or `silu(x) * up`."""
    if _can_fuse(layer, x, norm, up is not None) and (
        residual is None or residual.dtype == x.dtype
    ):
        scale = getattr(layer, "weight_scale_inv", None)
        weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        assert eps is not None
        constant = has_constant_weight(layer)
        return fused_linear(x, layer.weight, scale, layer.bias, residual, weight, eps, up, constant)
    if norm is not None:
        x = norm(x)
    y = layer(x if up is None else F.silu(x) * up)
    return y if residual is None else residual + y
