"""The initial decay parameters of a recurrent layer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def initial_decays(like: Tensor, rates: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Draws `A_log` and `dt_bias`."""
    rate = torch.empty_like(like, dtype=torch.float32).uniform_(rates[0], rates[1])
    step = torch.empty_like(rate).uniform_(math.log(0.001), math.log(0.1)).exp()
    return rate.clamp(min=1e-4).log(), step.expm1().log()
