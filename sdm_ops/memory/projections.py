"""The memory layer's initial values, its linear layers, and running several as one launch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..common.fusing import can_fuse, fusable, has_constant_weight
from .ops import _memory_project


def init_normal(weight: Tensor, dim: int) -> None:
    std = dim**-0.5
    nn.init.trunc_normal_(weight, std=std, a=-3 * std, b=3 * std)


@fusable
class Projection(nn.Linear):
    """Initialises itself, so that resetting the modules of a model in any order gives the same."""

    def reset_parameters(self) -> None:
        init_normal(self.weight, self.in_features)
        nn.init.zeros_(self.bias)


def fused(
    x: Tensor,
    layers: Sequence[Any],
    norm: nn.RMSNorm | None = None,
    residual: Tensor | None = None,
) -> Tensor | None:
    """The layers' results on `x [B, T, dim]`, side by side from `inputs.first_columns` on.

    `norm` comes before them, and `residual` after a single one. It is None if something has
    wrapped, hooked or cast one of the modules, which must then be called themselves.
    """
    if not can_fuse(x, layers, (Projection,), norm, residual):
        return None
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    norm_weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    assert eps is not None
    rows = None if residual is None else residual.flatten(0, 1)
    constant = all(has_constant_weight(layer) for layer in layers)
    joined = _memory_project(x.flatten(0, 1), weights, biases, norm_weight, eps, rows, constant)
    return joined.view(*x.shape[:2], joined.shape[-1])
