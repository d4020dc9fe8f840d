"""A gated delta net's `g` and `beta`, from their logits. Serving makes both in one launch."""

from typing import Any

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from ..runtime.builder import PlanBuilder
from ..runtime.call import Call
from ..runtime.dtypes import FLOATS
from ..runtime.op import op
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec
from ..runtime.triton_kernel import triton_kernel

_BLOCK = 256


def gates(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """`g` from `a [..., heads]` and `beta` from `b`, in float32 or wider. It is differentiable."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return -A_log.to(wide).exp() * F.softplus(a.to(wide) + dt_bias), b.to(wide).sigmoid()


def _reference(g: Tensor, beta: Tensor, *logits_and_parameters: Tensor) -> None:
    for out, result in zip((g, beta), gates(*logits_and_parameters), strict=True):
        out.copy_(result)


@triton_kernel(varying=["a_strides", "b_strides", "count", "heads"])
def delta_gates(  # type: ignore[no-untyped-def]
    g, beta, a, b, A_log, dt_bias, a_strides, b_strides, count, heads, BLOCK: tl.constexpr
):
    """A thread takes one head of a token. Bound by latency."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, head, inside = i // heads, i % heads, i < count
    step = tl.load(a + token * a_strides[0] + head * a_strides[1], inside).to(tl.float32)
    step += tl.load(dt_bias + head).to(tl.float32)
    # log(1 + small) would round away the slow decays, which matter most.
    small = tl.exp(-tl.abs(step))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    softplus = tl.maximum(step, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))
    tl.store(g + i, -tl.exp(tl.load(A_log + head).to(tl.float32)) * softplus, inside)
    rate = tl.load(b + token * b_strides[0] + head * b_strides[1], inside).to(tl.float32)
    tl.store(beta + i, tl.sigmoid(rate), inside)


def _plan(
    plan: PlanBuilder, g: TensorSpec, beta: TensorSpec, a: TensorSpec, b: TensorSpec,
    A_log: TensorSpec, dt_bias: TensorSpec,
) -> None:  # fmt: skip
    parameters: Any = dict(A_log=plan.contiguous(A_log), dt_bias=plan.contiguous(dt_bias))
    logits: Any = dict(a=a, b=b, a_strides=a.strides, b_strides=b.strides)
    sizes = dict(count=g.numel(), heads=g.shape[1], BLOCK=_BLOCK, warps=8, stages=1)
    plan.launch(
        delta_gates(ceil_div(g.numel(), _BLOCK), g=g, beta=beta, **logits, **parameters, **sizes)
    )


@op(title="GatedDeltaNet")
def _delta_gates(
    call: Call, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """`gates` on `[tokens, heads]`, with no gradient."""
    for name, x in dict(a=a, b=b).items():
        call.check.tensor(name, x, ("tokens", "heads"), FLOATS)
    for name, x in dict(A_log=A_log, dt_bias=dt_bias).items():
        call.check.tensor(name, x, ("heads",), FLOATS)
    g, beta = (call.empty(a.shape, torch.promote_types(a.dtype, torch.float32)) for _ in range(2))
    call.fill(_reference, _plan, g, beta, a, b, A_log, dt_bias)
    return g, beta
