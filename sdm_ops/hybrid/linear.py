"""A linear layer with the norm or SwiGLU before it and the residual after it, fused for serving."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..common.fusing import can_fuse, has_constant_weight
from ..gemm.layer import FP8Linear
from ..gemm.linear_ops import fused_linear


def apply_linear(
    layer: nn.Linear,
    x: Tensor,
    norm: nn.RMSNorm | None = None,
    up: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + layer(h)`, where `h` is `x`, `norm(x)` or `silu(x) * up`."""
    # No kernel of ours has SwiGLU before a 16-bit weight, and Inductor can fuse that itself.
    kinds = (nn.Linear, FP8Linear) if up is None else (FP8Linear,)
    if can_fuse(x, [layer], kinds, norm, residual):
        weight, scale = layer.operands() if isinstance(layer, FP8Linear) else (layer.weight, None)
        norm_weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        assert eps is not None
        constant = has_constant_weight(layer)
        return fused_linear(x, weight, scale, layer.bias, residual, norm_weight, eps, up, constant)
    if norm is not None:
        x = norm(x)
    y = layer(x if up is None else F.silu(x) * up)
    return y if residual is None else residual + y
