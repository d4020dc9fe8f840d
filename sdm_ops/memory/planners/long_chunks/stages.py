"""The stages that the forward and the backward share.

Each is planned once, for chunk 0, and `relaunch` then moves it on from chunk to chunk.
"""

from ....runtime.builder import PlanBuilder
from ....runtime.plan import Launch
from ....runtime.sizes import ceil_div
from ....runtime.spec import TensorSpec
from ..slot_map import DENSE, SlotMap
from ..tiles import MAX_CHUNK
from .matmul import Triangle, plan_matmul
from .records import Prepared

_HOT_WEIGHT_BITS = 11  # as in csrc/memory/long_chunks/hot_runs.cuh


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


def plan_hot_sums(
    plan: PlanBuilder, out: TensorSpec, prepared: Prepared, u: TensorSpec, chunks: int | slice
) -> None:
    """What each hot run of these chunks adds to its slot. `u` is `[streams, N, C, D]`."""
    weights, counts = prepared.hot_weights, prepared.runs.hot_runs
    assert weights and counts
    plan_matmul(
        plan,
        out,
        weights[:, chunks],
        u[:, chunks],
        Triangle.NONE,
        factor=2.0**-_HOT_WEIGHT_BITS,
        row_counts=counts[:, chunks, 0],
    )


def update_launch(
    prepared: Prepared,
    banks: TensorSpec,
    versions: TensorSpec | None,
    u_scales: TensorSpec,
    vec: int,
    slot_map: SlotMap = DENSE,
) -> Launch:
    """Applies a chunk's writes to the columns that `banks` has. It lacks `u` and `hot_sums`."""
    chunking, runs, width = prepared.chunking, prepared.runs, banks.shape[-1]
    update = chunking.kernel(
        "forward/update",
        pdl=True,
        Bank=banks.dtype,
        Operand=chunking.operand,
        VEC=vec,
        COMPACT=slot_map.is_compact,
    )
    return update.over_warps(
        chunking.streams * chunking.tasks * ceil_div(width, 32 * vec),
        shape=chunking.shape,
        n=0,
        width=width,
        tokens=prepared.tokens,
        updates=runs.updates,
        task_starts=prepared.sorted.task_starts,
        update_counts=runs.update_counts,
        latest_versions=runs.latest_versions,
        banks=banks,
        versions=versions,
        u=None,
        u_scales=u_scales,
        hot_sums=None,
        map=slot_map,
    )
