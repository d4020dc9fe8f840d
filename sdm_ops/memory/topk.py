"""Launches the product-key top-k kernels."""

import functools
import math

import torch
from torch import Tensor

from ..runtime.cuda import Kernel, kernel, warps
from ..runtime.sizes import power_of_two
from .reference import rank_pairs


@functools.cache
def _kernel(name: str, dtype: torch.dtype, factors: tuple[int, ...], k: int) -> Kernel:
    kept = max(32, power_of_two(k))
    return kernel(
        "memory/topk.cu",
        name,
        Score=dtype,
        K=k,
        FACTORS=",".join(map(str, factors)),
        Key="unsigned" if dtype.itemsize == 2 and math.prod(factors) <= 2**16 else "u64",
        KEPT=kept,
        TILE=max(kept, min(256, power_of_two(max(factors)))),
        PAIRS=",".join(str(i * 256 + j) for i, j in rank_pairs(k)),
    )


def topk(scores: Tensor, factors: tuple[int, ...], values: Tensor, slots: Tensor) -> None:
    inner, rows = max(1, torch.atleast_2d(scores).shape[-2]), math.prod(scores.shape[:-1])
    select = _kernel("topk", scores.dtype, factors, slots.shape[-1])
    select(
        warps(rows, early=True), scores.reshape(-1, inner, sum(factors)), rows, inner, values, slots
    )


def topk_backward(d_values: Tensor, slots: Tensor, factors: tuple[int, ...]) -> Tensor:
    k = slots.shape[-1]
    rows = d_values.reshape(-1, k)
    d_scores = rows.new_zeros(len(rows), sum(factors))
    spread = _kernel("topk_backward", rows.dtype, factors, k)
    spread(warps(len(rows)), rows, slots.contiguous(), len(rows), d_scores)
    return d_scores.view(*slots.shape[:-1], sum(factors))
