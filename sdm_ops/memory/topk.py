"""Plans product-key top-k and its gradient."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import CudaKernel, cuda_kernel
from ..runtime.sizes import next_power_of_two
from ..runtime.spec import TensorSpec
from .reference import rank_pairs

_MAX_TILE = 256  # columns that a warp sorts at once


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


@functools.cache
def _topk_kernel(dtype: torch.dtype, factors: tuple[int, ...], k: int) -> CudaKernel:
    padded_k = max(32, next_power_of_two(k))
    return cuda_kernel(
        "memory/topk.cu",
        "product_key_topk",
        # No PDL: started early, a few blocks crowd onto the SMs that the last kernel leaves free.
        Score=dtype,
        K=k,
        FACTORS=_listed(factors),
        SortKey="unsigned" if dtype.itemsize == 2 and math.prod(factors) <= 2**16 else "u64",
        PADDED_K=padded_k,
        TILE=max(padded_k, min(_MAX_TILE, next_power_of_two(max(factors)))),
        RANK_PAIRS=_listed([i * 256 + j for i, j in rank_pairs(k)]),
    )


def plan_topk(
    plan: PlanBuilder,
    values: TensorSpec,
    slots: TensorSpec,
    scores: TensorSpec,
    factors: Sequence[int],
) -> None:
    # The rows keep two strides, so that a slice of a wider projection needs no copy.
    *lead, columns = scores.shape
    rows, inner_rows = math.prod(lead), lead[-1] if lead else 1
    launch = _topk_kernel(scores.dtype, tuple(factors), slots.shape[-1]).over_warps(
        rows,
        scores=plan.reshape(scores, rows // inner_rows, inner_rows, columns),
        rows=rows,
        inner_rows=inner_rows,
        values=values,
        slots=slots,
    )
    plan.launch(launch)


def plan_topk_backward(
    plan: PlanBuilder,
    d_scores: TensorSpec,
    d_values: TensorSpec,
    slots: TensorSpec,
    factors: Sequence[int],
) -> None:
    rows, k = math.prod(slots.shape[:-1]), slots.shape[-1]
    backward = cuda_kernel(
        "memory/topk_backward.cu",
        "product_key_topk_backward",
        Score=d_values.dtype,
        K=k,
        FACTORS=_listed(factors),
    )
    plan.call(Tensor.zero_, d_scores)
    launch = backward.over_warps(
        rows,
        d_values=plan.reshape(d_values, rows, k),
        slots=plan.contiguous(slots),
        rows=rows,
        d_scores=d_scores.view(rows, d_scores.shape[-1]),
    )
    plan.launch(launch)
