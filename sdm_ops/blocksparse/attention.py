"""Plans block-sparse attention and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..common import accumulation
from ..common.attention import HALF, Reach, Saved, for_tma, plan_row_statistics
from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.dtypes import HALVES
from ..runtime.plan import Launch
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec
from . import portable
from .inputs import Attention
from .items import Schedule, plan_merge, plan_schedule

_THREADS = 384  # a producer warpgroup, and two consumers
_MAX_HOPPER_HEAD = 128


def _uses_hopper_kernels(plan: PlanBuilder, x: Attention[TensorSpec]) -> bool:
    suits = x.q.dtype in HALVES and x.q.shape[3] <= _MAX_HOPPER_HEAD
    return plan.card.is_hopper and suits and x.layout.sizes.block >= HALF


def _hopper_arguments(
    plan: PlanBuilder, x: Attention[TensorSpec], schedule: Schedule
) -> dict[str, Any]:
    """Those that both kernels take."""
    return {
        **for_tma(plan, "q", x.q),
        **for_tma(plan, "k", x.k),
        **for_tma(plan, "v", x.v),
        "queue": schedule.queue,
        "items": schedule.items,
        "ranges": schedule.ranges,
        "entries": schedule.entries,
        "sizes": schedule.sizes,
        "lengths": schedule.lengths,
        "group": x.q.shape[1] // x.k.shape[1],
        "scale": x.score_scale(),
    }


def _hopper_forward(
    plan: PlanBuilder, x: Attention[TensorSpec], schedule: Schedule, **results: TensorSpec | None
) -> Launch:
    blocks, workers = ceil_div(x.q.shape[3], 64), schedule.workers(plan)
    kernel = cuda_kernel(
        "blocksparse/attention/forward.cu",
        "blocksparse_attention",
        threads=_THREADS,
        pdl=True,
        BLOCK=x.layout.sizes.block,
        Query=x.q.dtype,
        Cache=x.q.dtype,
        CONSUMERS=2,
        TILE_KEYS=2 * HALF,
        K_BLOCKS=blocks,
        V_BLOCKS=blocks,
        MLA=False,
        SOFTCAP=False,
        MAX_STRETCH_BITS=accumulation.MAX_STRETCH_BITS,
        SHARED_BUDGET=plan.card.shared_bytes,
    )
    stretch_sums = None
    if x.k.shape[2] > 2**accumulation.MAX_STRETCH_BITS:
        stretch_sums = plan.empty((workers, 32 * blocks + 2, 2 * 128), torch.float32)
    return kernel(
        workers, **_hopper_arguments(plan, x, schedule), **results, stretch_sums=stretch_sums
    )


def _aligned(plan: PlanBuilder, x: Attention[TensorSpec]) -> Attention[TensorSpec]:
    return x._replace(q=plan.aligned_rows(x.q), k=plan.aligned_rows(x.k), v=plan.aligned_rows(x.v))


def plan_attention(
    plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, x: Attention[TensorSpec]
) -> None:
    x = _aligned(plan, x)
    on_hopper = _uses_hopper_kernels(plan, x)
    schedule = plan_schedule(plan, x, owns_keys=False, sums_in_stretches=on_hopper)
    shares, share_lses = schedule.shares(plan, out.shape[3]), schedule.shares(plan)
    forward = _hopper_forward if on_hopper else portable.forward_launch
    plan.launch(forward(plan, x, schedule, out=out, lse=lse, shares=shares, share_lses=share_lses))
    plan_merge(plan, schedule, out, shares, lse, share_lses)


def _hopper_backward(
    plan: PlanBuilder,
    x: Attention[TensorSpec],
    schedule: Schedule,
    d_out: TensorSpec,
    **tensors: TensorSpec | None,
) -> Launch:
    kernel = cuda_kernel(
        "blocksparse/attention/backward.cu",
        "blocksparse_attention_backward",
        threads=_THREADS,
        pdl=True,
        BLOCK=x.layout.sizes.block,
        K_BLOCKS=ceil_div(x.q.shape[3], 64),
        V_BLOCKS=ceil_div(x.q.shape[3], 64),
        SOFTCAP=False,
        Value=x.q.dtype,
        OWNS_KEYS=tensors["second_gradient"] is not None,
        SHARED_BUDGET=plan.card.shared_bytes,
    )
    arguments = _hopper_arguments(plan, x, schedule) | for_tma(plan, "d_out", d_out)
    return kernel(schedule.workers(plan), **arguments, **tensors, reach=Reach.of(x.causal))


def plan_attention_backward(
    plan: PlanBuilder,
    gradients: Sequence[TensorSpec],
    x: Attention[TensorSpec],
    saved: Saved[TensorSpec],
) -> None:
    dq, dk, dv = gradients
    if 0 in dq.shape:
        plan.call(Tensor.zero_, dk)
        plan.call(Tensor.zero_, dv)
        return
    x = _aligned(plan, x)
    saved = saved._replace(out=plan.aligned_rows(saved.out), d_out=plan.aligned_rows(saved.d_out))
    statistics = plan_row_statistics(plan, saved, inside=dq)  # so the keys' pass comes first
    backward = _hopper_backward if _uses_hopper_kernels(plan, x) else portable.backward_launch
    for first, second in ((dk, dv), (dq, None)):
        if 0 in first.shape:
            continue
        schedule = plan_schedule(plan, x, owns_keys=second is not None)
        first_shares, second_shares = (
            t and schedule.shares(plan, t.shape[3]) for t in (first, second)
        )
        launch = backward(
            plan,
            x,
            schedule,
            saved.d_out,
            statistics=statistics,
            first_gradient=first,
            second_gradient=second,
            first_shares=first_shares,
            second_shares=second_shares,
        )
        plan.launch(launch)
        plan_merge(plan, schedule, first, first_shares)
        if second:
            plan_merge(plan, schedule, second, second_shares)
