"""Plans copying, clearing and summing whole banks, with a kernel that the GPU can choose to skip.

Each function takes `wanted`: None, or one int32. Where that is 0, the launch does nothing.
"""

from typing import NamedTuple

import torch

from ....runtime.builder import PlanBuilder
from ....runtime.cuda_kernel import cuda_kernel
from ....runtime.spec import TensorSpec

_BLOCKS_PER_SM = 8
_MAX_ROW_STRIDE = 2**30  # a ScratchState counts its bytes in 32 bits


class _BankShape(NamedTuple):
    """As in csrc/memory/short_chunks/sum_banks.cu."""

    N: int
    H: int
    S: int
    D: int


def _batched(banks: TensorSpec) -> TensorSpec:
    return banks if banks.dim() == 4 else banks[None]


def plan_sum(
    plan: PlanBuilder, out: TensorSpec, terms: TensorSpec | None, wanted: TensorSpec | None
) -> TensorSpec:
    """`out [N, H, S, D]` gets the sum of `terms [count, N, H, S, D]`, or zeros for None."""
    kernel = cuda_kernel(
        "memory/short_chunks/sum_banks.cu",
        "sum_banks",
        threads=256,
        In=(terms or out).dtype,
        Out=out.dtype,
    )
    launch = kernel(
        plan.card.sms * _BLOCKS_PER_SM,
        shape=_BankShape(*out.shape),
        out=out,
        banks=terms and plan.aligned_rows(terms),
        count=terms.shape[0] if terms else 0,
        wanted=wanted,
    )
    plan.launch(launch)
    return out


def rounded(
    plan: PlanBuilder, banks: TensorSpec, dtype: torch.dtype, B: int, wanted: TensorSpec | None
) -> TensorSpec:
    """`[B, H, S, D]`, as a `ScratchState` reads it: in the values' dtype, and with aligned rows."""
    banks = _batched(banks)
    if banks.dtype == dtype and banks.strides[-2] < _MAX_ROW_STRIDE:
        banks = plan.aligned_rows(banks)
    else:
        banks = plan_sum(plan, plan.empty(banks.shape, dtype), banks[None], wanted)
    return banks.expand(B, *banks.shape[1:])
