"""Linear layers that multiply their operands as they are: their record, and plain PyTorch."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..runtime.spec import TensorLike


class Layers(NamedTuple, Generic[TensorLike]):
    """Linear layers on one input, and what stands before and after them."""

    weights: Sequence[TensorLike]
    biases: Sequence[TensorLike | None]
    norm_weight: TensorLike | None = None  # of an RMSNorm of the input
    eps: float = 0.0
    residual: TensorLike | None = None  # of a single layer
    constant_weights: bool = False  # no kernel that may still be running writes them


def linear_into(out: Tensor, x: Tensor, weight: Tensor, addend: Tensor | None) -> None:
    """`out = addend + x @ weight.T`, on matrices."""
    if x.is_cpu and x.dtype == torch.bfloat16:
        # With AMX, PyTorch reads past the end of a row, which NaN in the next one then spoils.
        wide = x.float() @ weight.float().T
        out.copy_(wide if addend is None else wide + addend)
    elif addend is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(addend, x, weight.T, out=out)
