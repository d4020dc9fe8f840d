"""Plans taking one slab of the bank's gradient dM from the last chunk back to the first.

For each chunk, with dM' the gradient at its end:

dv = X^T (B^T dy + beta k dM')
dM = decay dM' + q dy - k dv

On the way it adds this slab's share to the `RowDots`. Those need each chunk's starting rows, so it
first replays the writes from the residuals u, and keeps every version of a row.
"""

from typing import NamedTuple

import torch

from ....runtime.builder import PlanBuilder
from ....runtime.cuda_kernel import WARPS_PER_BLOCK, relaunch
from ....runtime.plan import Launch
from ....runtime.sizes import ceil_div, round_up
from ....runtime.spec import TensorSpec
from .matmul import Triangle, plan_matmul
from .records import Prepared, RowDots, TokenOperands
from .stages import initial_amax, sequence_scales, to_operand, update_launch

_HOT_WARPS = 4096  # which mostly find nothing to do


class Slab(NamedTuple):
    """Some columns of everything that has them."""

    columns: slice
    vec: int  # columns for a lane
    banks: TensorSpec  # [B, H, S, width]
    d_banks: TensorSpec  # [streams, S, width]: dM, which starts as the final banks' gradient
    d_initial: TensorSpec | None  # [H, S, width] float32: the sum over packed documents
    dv_scales: TensorSpec  # [streams, N, C]

    @property
    def width(self) -> int:
        return self.banks.shape[-1]


class _SortedTables(NamedTuple):
    """As in csrc/memory/long_chunks/backward/sweep_inputs.cuh, as are the next two."""

    tokens: TensorSpec
    sorted: TensorSpec
    entries: TensorSpec | None
    task_starts: TensorSpec
    hot_groups: TensorSpec | None


class _StartRows(NamedTuple):
    banks: TensorSpec
    versions: TensorSpec | None
    latest_versions: TensorSpec | None


class _TokenGradients(NamedTuple):
    dv_dy: TensorSpec
    dv_scales: TensorSpec
    dy_scales: TensorSpec


def _replay_writes(
    plan: PlanBuilder, prepared: Prepared, operands: TokenOperands, slab: Slab
) -> _StartRows:
    streams, N, runs = prepared.chunking.streams, prepared.chunking.shape.N, prepared.runs
    if N == 1:
        return _StartRows(slab.banks, None, None)
    shape = (streams, (N - 1) * runs.versions_per_chunk, slab.width)
    versions = plan.empty(shape, slab.banks.dtype)
    update = update_launch(prepared, slab.banks, versions, operands.u.scales, slab.vec)
    for n in range(N - 1):
        u = operands.u.values[:, n, :, slab.columns]
        hot_sums = operands.hot_sums and operands.hot_sums[:, n, :, slab.columns]
        plan.launch(relaunch(update, n=n, u=u, hot_sums=hot_sums))
    return _StartRows(slab.banks, versions, runs.latest_versions)


def _gather_launch(
    prepared: Prepared, operands: TokenOperands, dots: RowDots, slab: Slab, rhs_amax: TensorSpec
) -> Launch:
    """Adds beta k dM' to a chunk's `rhs`. It lacks that and the chunk's `u`."""
    chunking = prepared.chunking
    kernel = chunking.kernel(
        "backward/gather_gradient",
        pdl=True,
        Bank=slab.banks.dtype,
        Operand=chunking.operand,
        VEC=slab.vec,
    )
    return kernel.over_warps(
        chunking.streams * chunking.shape.C,
        shape=chunking.shape,
        n=0,
        width=slab.width,
        tokens=prepared.tokens,
        terms=prepared.matrices.terms,
        d_banks=slab.d_banks,
        u=None,
        u_scales=operands.u.scales,
        rhs=None,
        rhs_amax=rhs_amax,
        end_dots=dots.at_end,
    )


def _step_back_launches(
    plan: PlanBuilder,
    prepared: Prepared,
    operands: TokenOperands,
    dots: RowDots,
    slab: Slab,
    start_rows: _StartRows,
) -> list[Launch]:
    """They take dM' to dM: first any hot groups of entries, and then every run."""
    chunking, runs = prepared.chunking, prepared.runs
    tables = _SortedTables(
        prepared.tokens,
        prepared.sorted.entries,
        runs.backward_entries,
        prepared.sorted.task_starts,
        runs.hot_entry_groups,
    )
    dv_dy = operands.dv_dy[..., slab.columns]
    sums_shape = (chunking.streams, chunking.groups, 32 * slab.vec)
    group_sums = plan.empty(sums_shape, torch.float32) if chunking.has_hot_runs else None
    arguments = {
        "shape": chunking.shape,
        "n": 0,
        "width": slab.width,
        "tables": tables,
        "start_rows": start_rows,
        "gradients": _TokenGradients(dv_dy, slab.dv_scales, operands.dy_scales),
        "group_sums": group_sums,
        "start_dots": dots.at_start,
    }
    options = {"pdl": True, "Bank": slab.banks.dtype, "Operand": chunking.operand, "VEC": slab.vec}
    kernel = chunking.kernel("backward/bank_gradient", **options, PACKED=slab.d_initial is not None)
    every_run = kernel.over_warps(
        chunking.streams * chunking.tasks,
        d_banks=slab.d_banks,
        d_initial=slab.d_initial,
        **arguments,
    )
    if not group_sums:
        return [every_run]
    warps = round_up(ceil_div(_HOT_WARPS, chunking.streams), WARPS_PER_BLOCK)
    kernel = chunking.kernel("backward/reduce_hot_gradients", **options)
    hot_groups = kernel.over_warps(chunking.streams * warps, warps_per_stream=warps, **arguments)
    return [hot_groups, every_run]


def plan_reverse_sweep(
    plan: PlanBuilder, prepared: Prepared, operands: TokenOperands, dots: RowDots, slab: Slab
) -> None:
    """Takes `slab.d_banks` back to the start, and fills the slab's columns of dv."""
    chunking, matrices = prepared.chunking, prepared.matrices
    C, N = chunking.shape.C, chunking.shape.N
    u = operands.u.values[..., slab.columns]
    dv, dy = (operands.dv_dy[i, ..., slab.columns] for i in range(2))
    start_rows = _replay_writes(plan, prepared, operands, slab)

    rhs = chunking.empty(plan, torch.float32, C, slab.width)
    scales = sequence_scales(plan, prepared, operands.dy_scales, matrices.b_scales)
    plan_matmul(plan, rhs, matrices.B.mT, dy, Triangle.UPPER_A, scales)

    rhs_amax = initial_amax(plan, prepared)
    rhs_operand = plan.empty((chunking.streams, C, slab.width), chunking.operand)
    gather = _gather_launch(prepared, operands, dots, slab, rhs_amax)
    first_rhs = chunking.by_token(rhs[:, 0])
    scale_rhs = to_operand(prepared, rhs_operand, slab.dv_scales, first_rhs, rhs_amax)
    step_back = _step_back_launches(plan, prepared, operands, dots, slab, start_rows)
    for n in reversed(range(N)):
        plan.launch(relaunch(gather, n=n, u=u[:, n], rhs=rhs[:, n]))
        plan.launch(relaunch(scale_rhs, n=n, x=chunking.by_token(rhs[:, n])))
        plan_matmul(plan, dv[:, n], matrices.X[:, n].mT, rhs_operand, Triangle.UPPER_A)
        for launch in step_back:
            plan.launch(relaunch(launch, n=n))
