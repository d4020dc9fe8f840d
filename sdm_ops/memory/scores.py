"""Turns the scores of the selected slots into weights."""

from collections.abc import Callable

import torch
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
