"""The gated RMSNorm's kernels. A program takes a few rows at a time. Bound by memory bandwidth."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.builder import PlanBuilder
from ...runtime.sizes import ceil_div, next_power_of_two
from ...runtime.spec import TensorSpec
from ...runtime.triton_kernel import triton_kernel
from .spans import blocks_for

_ELEMENTS = 1024  # that a program has at once


@triton.jit
def _load(x, rows, columns, heads, inside):  # type: ignore[no-untyped-def]
    """`x` is an address, and the strides of its tokens and heads."""
    start = x[0] + rows // heads * x[1] + rows % heads * x[2]
    return tl.load(start + columns, inside, 0.0).to(tl.float32)


@triton_kernel(varying=["row_count", "heads"])
def gated_norm(  # type: ignore[no-untyped-def]
    out, y, gate, weight, eps, row_count, heads,
    V: tl.constexpr, BLOCK_V: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK_V)[None, :]
    inside = (rows < row_count) & (columns < V)
    values, logits = (
        _load(y, rows, columns, heads, inside),
        _load(gate, rows, columns, heads, inside),
    )
    normed = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / V + eps)
    gains = tl.load(weight + columns, columns < V, 0.0).to(tl.float32)
    result = tl.where(values == 0, 0.0, normed * gains * logits * tl.sigmoid(logits))
    tl.store(out + rows * V + columns, result, inside)


@triton_kernel(varying=["row_count", "heads"])
def gated_norm_backward(  # type: ignore[no-untyped-def]
    dy, d_gate, shares, d_out, y, gate, weight, eps, row_count, heads,
    V: tl.constexpr, BLOCK_V: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each program writes its own share of the weight's gradient."""
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)[None, :]
    gains = tl.load(weight + columns, columns < V, 0.0).to(tl.float32)
    d_gains = tl.zeros((ROWS, BLOCK_V), tl.float32)
    for first in range(program * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (rows < row_count) & (columns < V)
        values, logits = (
            _load(y, rows, columns, heads, inside),
            _load(gate, rows, columns, heads, inside),
        )
        incoming = _load(d_out, rows, columns, heads, inside)
        norms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / V + eps)
        normed, opening = tl.where(inside, values * norms, 0.0), tl.sigmoid(logits)
        d_scaled = incoming * logits * opening
        d_gains += d_scaled * normed
        along = tl.sum(d_scaled * gains * normed, 1)[:, None] / V
        tl.store(dy + rows * V + columns, (d_scaled * gains - along * normed) * norms, inside)
        slope = opening * (1 + logits * (1 - opening))
        tl.store(d_gate + rows * V + columns, incoming * normed * gains * slope, inside)
    tl.store(shares + program * V + columns, tl.sum(d_gains, 0)[None, :], columns < V)


def _arguments(plan: PlanBuilder, weight: TensorSpec, **rows: TensorSpec) -> dict[str, Any]:
    tokens, heads, V = rows["y"].shape
    block = next_power_of_two(V)
    sizes = dict(row_count=tokens * heads, heads=heads, V=V, BLOCK_V=block, ROWS=_ELEMENTS // block)
    readable = {name: plan.unit_stride(x) for name, x in rows.items()}
    given = {name: (x, *x.strides[:2]) for name, x in readable.items()}
    return dict(weight=plan.contiguous(weight), warps=4, stages=1, **sizes, **given)


def plan_norm(
    plan: PlanBuilder,
    out: TensorSpec,
    y: TensorSpec,
    gate: TensorSpec,
    weight: TensorSpec,
    eps: float,
) -> None:
    given = _arguments(plan, weight, y=y, gate=gate)
    plan.launch(gated_norm(ceil_div(given["row_count"], given["ROWS"]), out=out, eps=eps, **given))


def _sum_shares(d_weight: Tensor, shares: Tensor) -> None:
    d_weight.copy_(shares.sum(0))


def plan_norm_backward(
    plan: PlanBuilder, gradients: list[TensorSpec], d_out: TensorSpec, y: TensorSpec,
    gate: TensorSpec, weight: TensorSpec, eps: float,
) -> None:  # fmt: skip
    (dy, d_gate, d_weight), given = gradients, _arguments(plan, weight, d_out=d_out, y=y, gate=gate)
    programs = blocks_for(ceil_div(given["row_count"], given["ROWS"]), plan.card, 32)
    shares = plan.empty((programs, given["V"]), torch.float32)
    plan.launch(
        gated_norm_backward(programs, dy=dy, d_gate=d_gate, shares=shares, eps=eps, **given)
    )
    plan.call(_sum_shares, d_weight, shares)
