"""What the memory layer does to its slots' scores, before and after top-k."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Activation(nn.Module):
    """Turns the selected scores into weights."""

    def __init__(self, name: str, scale: float) -> None:
        super().__init__()
        self.scale = scale if name == "Softmax" else 1.0
        self.function: Callable[[Tensor], Tensor] | None = None
        if name in ("Softmax", "Softmin", "LogSoftmax"):
            self.function = getattr(nn, name)(dim=-1)
        elif name != "l2_normalize":
            self.function = getattr(nn, name)()

    def forward(self, x: Tensor) -> Tensor:
        x = widened(x)
        if self.function is None:
            return x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-12)
        return self.function(x if self.scale == 1.0 else x * self.scale)


def batch_norm(norm: nn.BatchNorm1d, x: Tensor, live: Tensor | None, serving: bool) -> Tensor:
    """`norm` over the tokens, leaving padding out. Serving uses the running statistics."""
    rows = x.flatten(0, 1)
    if not serving and (live is None or not norm.training):
        return norm(rows).view_as(x)
    mean, variance, seen = norm.running_mean, norm.running_var, norm.num_batches_tracked
    assert mean is not None and variance is not None and seen is not None
    if live is None or serving:
        return F.batch_norm(rows, mean, variance, norm.weight, norm.bias, eps=norm.eps).view_as(x)
    live = live.flatten(0, 1)
    count = live.sum().clamp(min=1)
    batch_mean = (widened(rows) * live).sum(0) / count
    squares = ((rows - batch_mean).square() * live).sum(0)
    with torch.no_grad():
        seen += 1
        rate = (count > 1) * (1 / seen if norm.momentum is None else norm.momentum)
        mean += rate * (batch_mean - mean)
        variance += rate * (squares / (count - 1).clamp(min=1) - variance)
    scale = norm.weight * (squares / count + norm.eps).rsqrt()
    return ((x - batch_mean) * scale + norm.bias).to(x.dtype)
