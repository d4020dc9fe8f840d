"""The stages that the forward and the backward share.

Each is planned once, for chunk 0, and `relaunch` then moves it on from chunk to chunk.
"""

from typing import NamedTuple

import torch

from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import WARPS_PER_BLOCK, relaunch
from ...runtime.plan import Launch
from ...runtime.sizes import ceil_div, round_up
from ...runtime.spec import TensorSpec
from ..tiles import MAX_CHUNK
from .records import Chunking, Prepared

_MIN_HOT_CHUNK = 1024  # in a shorter one, no run is long enough to be worth a launch
_HOT_WARPS = 4096  # which mostly find nothing to do


class Scaled(NamedTuple):
    """An operand of the dense products. csrc/memory/scaling.cuh explains its scales."""

    values: TensorSpec  # [streams, N, C, width], divided by their scale
    scales: TensorSpec  # [streams, N, C]


def sequence_scales(
    plan: PlanBuilder,
    prepared: Prepared,
    scales: TensorSpec,
    factors: TensorSpec | None = None,
    sign: float = 1.0,
    out: TensorSpec | None = None,
) -> TensorSpec:
    """`sign * scales * factors` for each token, with a NaN in `scales` spread over its sequence."""
    chunking = prepared.chunking
    out = out or chunking.per_token(plan)
    launch = chunking.kernel("sequence_scales", threads=256, pdl=True, MAX_CHUNK=MAX_CHUNK)(
        chunking.chunks,
        C=chunking.shape.C,
        tokens=prepared.tokens,
        scales=scales,
        factors=factors,
        sign=sign,
        out=out,
    )
    plan.launch(launch)
    return out


def initial_amax(plan: PlanBuilder, prepared: Prepared) -> TensorSpec:
    """For what X will multiply: zeros, but NaN for the sequences whose part of X overflowed."""
    return sequence_scales(plan, prepared, prepared.matrices.x_overflows)


def to_operand(
    prepared: Prepared, out: TensorSpec, scales: TensorSpec, x: TensorSpec, amax: TensorSpec
) -> Launch:
    """Scales `x [B, tokens, H, width]` into `out [streams, tokens, width]`, from chunk 0 on."""
    chunking = prepared.chunking
    _, tokens, width = out.shape
    kernel = chunking.kernel("forward/to_operand", pdl=True, Value=x.dtype, Operand=out.dtype)
    return kernel.over_warps(
        chunking.streams * tokens,
        shape=chunking.shape,
        n=0,
        chunks=tokens // chunking.shape.C,
        width=width,
        tokens=prepared.tokens,
        x=x,
        amax=amax,
        out=out,
        scales=scales,
    )


def hot_sums(plan: PlanBuilder, chunking: Chunking, width: int, vec: int) -> TensorSpec | None:
    """Room for the sums of one chunk's hot groups, if it is long enough to have any reduced."""
    if chunking.shape.C < _MIN_HOT_CHUNK:
        return None
    return plan.empty((chunking.streams, chunking.groups, round_up(width, 32 * vec)), torch.float32)


def hot_warps_per_stream(chunking: Chunking) -> int:
    return round_up(ceil_div(_HOT_WARPS, chunking.streams), WARPS_PER_BLOCK)


def plan_update(plan: PlanBuilder, launches: list[Launch], n: int, u: TensorSpec) -> None:
    """Applies the writes of chunk n, whose residuals are `u [streams, C, width]`."""
    for launch in launches:
        plan.launch(relaunch(launch, n=n, u=u))


def update_launches(
    plan: PlanBuilder,
    prepared: Prepared,
    banks: TensorSpec,
    versions: TensorSpec | None,
    u_scales: TensorSpec,
    vec: int,
) -> list[Launch]:
    """For `plan_update`, on the columns that `banks` has."""
    chunking, runs, width = prepared.chunking, prepared.runs, banks.shape[-1]
    sums = hot_sums(plan, chunking, width, vec)
    shared = {
        "shape": chunking.shape,
        "n": 0,
        "width": width,
        "updates": runs.updates,
        "u": None,
        "u_scales": u_scales,
        "hot_groups": runs.hot_update_groups,
        "hot_sums": sums,
        "hot_decays": sums and plan.empty(sums.shape[:2], torch.float32),
    }
    launches = []
    if sums:
        warps = hot_warps_per_stream(chunking)
        reduce = chunking.kernel(
            "forward/reduce_hot_updates", pdl=True, Operand=chunking.operand, VEC=vec
        )
        launches.append(
            reduce.over_warps(chunking.streams * warps, warps_per_stream=warps, **shared)
        )
    update = chunking.kernel(
        "forward/update", pdl=True, Bank=banks.dtype, Operand=chunking.operand, VEC=vec
    )
    launch = update.over_warps(
        chunking.streams * chunking.tasks * ceil_div(width, 32 * vec),
        tokens=prepared.tokens,
        task_starts=prepared.sorted.task_starts,
        update_counts=runs.update_counts,
        latest_versions=runs.latest_versions,
        banks=banks,
        versions=versions,
        **shared,
    )
    return [*launches, launch]
