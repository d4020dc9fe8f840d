"""What the memory layer does to its slots' scores, before and after top-k."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.checks import is_known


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


def _batch_statistics(norm: Any, rows: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of the live rows. Also moves the running ones."""
    count = live.sum().clamp(min=1)
    mean = (widened(rows) * live).sum(0) / count
    squares = ((rows - mean).square() * live).sum(0)
    with torch.no_grad():
        norm.num_batches_tracked.add_(1)
        momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
        rate = (count > 1) * momentum
        norm.running_mean.add_(rate * (mean - norm.running_mean))
        norm.running_var.add_(rate * (squares / (count - 1).clamp(min=1) - norm.running_var))
    return mean, squares / count


def batch_norm(norm: Any, x: Tensor, live: Tensor | None, serving: bool) -> Tensor:
    """A `BatchNorm1d` over the tokens, leaving padding out. Serving uses the running statistics."""
    rows, learning = x.flatten(0, 1), norm.training and not serving
    mean, variance = norm.running_mean, norm.running_var
    # PyTorch's own cannot be traced with a number of rows that depends on data. In torch 2.11 it
    # takes no DTensor either.
    traceable = is_known(rows.shape[0] > 0) or is_known(rows.shape[0] == 0)
    stock = traceable and not hasattr(x, "device_mesh")
    if stock and serving:
        return F.batch_norm(rows, mean, variance, norm.weight, norm.bias, eps=norm.eps).view_as(x)
    if stock and (live is None or not learning):
        return norm(rows).view_as(x)
    if learning:
        live = torch.ones_like(x[..., :1], dtype=torch.bool) if live is None else live
        mean, variance = _batch_statistics(norm, rows, live.flatten(0, 1))
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return ((x - mean) * scale + norm.bias).to(x.dtype)
