"""Plans the forward sweep of the chunked form. For each chunk, from its starting bank M:

u  = X (v - k M)        gather, then solve
y  = q M + B u          the second term for all chunks at the end
M' = decay M + beta k u
"""

from collections.abc import Iterator

import torch

from ....common.sequences import Sequences
from ....runtime.builder import PlanBuilder
from ....runtime.cuda_kernel import relaunch
from ....runtime.plan import Launch
from ....runtime.sizes import ceil_div
from ....runtime.spec import TensorSpec
from ...inputs import Residuals, Tokens
from ..slot_map import DENSE, SlotMap
from ..tiles import vector_width
from .matmul import Triangle, plan_matmul
from .prepare import prepare
from .records import Chunking, Prepared, Scaled, Sweep
from .stages import initial_amax, plan_hot_sums, sequence_scales, to_operand, update_launch

# For each row. At 16 bytes a lane, a slab of 65,536 slots then stays in L2.
_GATHER_LANES = 16


def _gather(
    prepared: Prepared,
    y: TensorSpec | None,
    rhs: TensorSpec,
    rhs_amax: TensorSpec,
    banks: TensorSpec,
    versions: TensorSpec | None,
    v: TensorSpec,
    slot_map: SlotMap,
) -> Launch:
    chunking, vec = prepared.chunking, vector_width(banks, _GATHER_LANES)
    gather = chunking.kernel(
        "forward/gather",
        pdl=True,
        Bank=banks.dtype,
        Value=v.dtype,
        VEC=vec,
        LANES=_GATHER_LANES,
        COMPACT=slot_map.is_compact,
    )
    slabs = ceil_div(chunking.shape.D, _GATHER_LANES * vec)
    return gather.over_warps(
        chunking.streams * slabs * chunking.shape.C,
        shape=chunking.shape,
        n=0,
        tokens=prepared.tokens,
        terms=prepared.matrices.terms,
        banks=banks,
        versions=versions,
        v=v,
        y=y,
        rhs=rhs,
        rhs_amax=rhs_amax,
        map=slot_map,
    )


def _equal_chunks(chunking: Chunking) -> Iterator[tuple[slice, slice, tuple[int, int]]]:
    """The whole chunks, and then any part of one: the chunks, their tokens, and both counts."""
    _, T, _, _, C, _ = chunking.shape
    whole, rest = divmod(T, C)
    if whole:
        yield slice(whole), slice(whole * C), (whole, C)
    if rest:
        yield slice(whole, None), slice(whole * C, None), (1, rest)


def _add_readings_within_chunks(
    plan: PlanBuilder, y: TensorSpec, prepared: Prepared, u: Scaled
) -> None:
    """y += B u"""
    chunking, matrices = prepared.chunking, prepared.matrices
    scales = sequence_scales(plan, prepared, u.scales, matrices.b_scales)
    heads = (chunking.B, chunking.shape.H)
    operands = [x.unflatten(0, heads) for x in (matrices.B, u.values, scales)]
    for chunks, tokens, counts in _equal_chunks(chunking):
        out = y[:, tokens].unflatten(1, counts).permute(0, 3, 1, 2, 4)
        B, values, part_scales = (x[:, :, chunks] for x in operands)
        plan_matmul(plan, out, B, values, Triangle.LOWER_A, part_scales, add=True)


def plan_sweep(
    plan: PlanBuilder,
    y: TensorSpec | None,
    banks: TensorSpec,
    v: TensorSpec,
    prepared: Prepared,
    u: Scaled | None = None,
    slot_map: SlotMap = DENSE,
) -> Scaled:
    """Fills any `y`, and returns the residuals u. They go to `u`, if that is given."""
    chunking = prepared.chunking
    _, _, S, D, C, N = chunking.shape
    u = u or Scaled(chunking.empty(plan, chunking.operand, C, D), chunking.per_token(plan))
    rhs = plan.empty((chunking.streams, C, D), torch.float32)
    rhs_amax = initial_amax(plan, prepared)
    rhs_operand = plan.empty(rhs.shape, chunking.operand)
    versions = prepared.runs.latest_versions and plan.empty((chunking.streams, S, D), banks.dtype)
    hot_shape = (chunking.streams, chunking.hot_rows, D)
    hot_sums = prepared.hot_weights and plan.empty(hot_shape, chunking.operand)

    gather = _gather(prepared, y, rhs, rhs_amax, banks, versions, v, slot_map)
    scale_rhs = to_operand(prepared, rhs_operand, u.scales, chunking.by_token(rhs), rhs_amax)
    update = update_launch(prepared, banks, versions, u.scales, vector_width(banks), slot_map)
    for n in range(N):
        X, residuals = prepared.matrices.X[:, n], u.values[:, n]
        plan.launch(relaunch(gather, n=n))
        plan.launch(relaunch(scale_rhs, n=n))
        plan_matmul(plan, residuals, X, rhs_operand, Triangle.LOWER_A, overflows=u.scales[:, n])
        if prepared.sweep is Sweep.IN_PLACE or n + 1 < N:
            if hot_sums:
                # A hot run takes the scale of one token, which must show an overflow of any.
                sequence_scales(plan, prepared, u.scales, out=u.scales)
                plan_hot_sums(plan, hot_sums, prepared, u.values, n)
            plan.launch(relaunch(update, n=n, u=residuals, hot_sums=hot_sums))
    if y:
        _add_readings_within_chunks(plan, y, prepared, u)
    return u


def plan_scan(
    plan: PlanBuilder,
    y: TensorSpec,
    final: TensorSpec | None,
    kept: Residuals[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
) -> None:
    B, T, H, D = x.v.shape
    S = bank.shape[-2]
    banks = plan.copy(final, bank) if final else plan.unit_stride(bank).expand(B, H, S, D)
    sweep = Sweep.IN_PLACE if final else Sweep.READ_ONLY
    prepared = prepare(plan, x, sequences.of_tokens, S, sweep)

    C, N = prepared.chunking.shape.C, prepared.chunking.shape.N
    if T == N * C:
        u = Scaled(kept.u.view(B * H, N, C, D), kept.scales.view(B * H, N, C))
        plan_sweep(plan, y, banks, x.v, prepared, u)
    else:
        u = plan_sweep(plan, y, banks, x.v, prepared)
        plan.copy(kept.u, u.values.view(B, H, N * C, D)[:, :, :T])
        plan.copy(kept.scales, u.scales.view(B, H, N * C)[:, :, :T])
