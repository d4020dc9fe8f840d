"""Finishes gradients that a kernel has made in several parts of K."""

import torch
import triton.language as tl

from ...runtime.builder import PlanBuilder
from ...runtime.sizes import ceil_div, next_power_of_two
from ...runtime.spec import TensorSpec
from ...runtime.triton_kernel import triton_kernel
from ..inputs import NORM_EPS, Scaling, Tokens
from .stages import Shares

_EPS = tl.constexpr(NORM_EPS)
_ROWS = 16


@triton_kernel(varying=["row_count", "T", "H"])
def unnormalize(  # type: ignore[no-untyped-def]
    out, shares, x, x_strides, row_count, T, H,
    K: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Takes from each row's gradient its part along that row of `x`. Bound by memory bandwidth."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK_K)[None, :]
    inside = (row < row_count) & (column < K)
    gradient = tl.load(shares + row * K + column, inside, 0.0)
    start = row // (T * H) * x_strides[0] + row // H % T * x_strides[1] + row % H * x_strides[2]
    # Padding has a gradient of zeros, and may hold NaN.
    is_live = tl.sum((gradient != 0).to(tl.int32), 1)[:, None] > 0
    vector = tl.load(x + start + column, inside & is_live, 0.0).to(tl.float32)
    along = tl.sum(gradient * vector, 1) / (tl.sum(vector * vector, 1) + _EPS)
    tl.store(out + row * K + column, gradient - along[:, None] * vector, inside)


def new_shares(plan: PlanBuilder, out: Tokens[TensorSpec], parts: int) -> Shares:
    shapes = out.q.shape, out.k.shape, (parts, *out.g.shape), (parts, *out.beta.shape)
    return Shares._make(plan.empty(shape, torch.float32) for shape in shapes)


def _sum_parts(out: torch.Tensor, parts: torch.Tensor) -> None:
    out.copy_(parts.sum(0))


def plan_finish(
    plan: PlanBuilder,
    out: Tokens[TensorSpec],
    shares: Shares,
    x: Tokens[TensorSpec],
    scaling: Scaling,
) -> None:
    """The shares of `q` and `k` treat their norms as constants."""
    B, T, H, K = x.k.shape
    for result, share, vectors in zip(out[:2], shares[:2], x[:2], strict=True):
        if not scaling.normalize:
            plan.copy(result, share)
            continue
        plan.launch(
            unnormalize(
                ceil_div(B * T * H, _ROWS), out=result, shares=share, x=vectors,
                x_strides=vectors.strides[:3], row_count=B * T * H, T=T, H=H, K=K,
                BLOCK_K=next_power_of_two(K), ROWS=_ROWS, warps=4, stages=1,
            )
        )  # fmt: skip
    plan.call(_sum_parts, out.g, shares.g)
    plan.call(_sum_parts, out.beta, shares.beta)
