"""A linear layer in plain PyTorch, for the references that multiply 16-bit operands as they are."""

import torch
from torch import Tensor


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
