"""Plans the backward over long chunks, from the residuals u alone.

1. Prepare the chunks again, and make u and dy operands of the dense products.
2. Columns of the bank are independent, so take one slab of them at a time through the reverse
   sweep. That gives the gradients of the bank and of v, and some dot products with rows.
3. From those and from the gradients of A and B, find the gradients of k, q, beta and g.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....common.sequences import Sequences
from ....runtime.builder import PlanBuilder
from ....runtime.sizes import ceil_div
from ....runtime.spec import TensorSpec
from ...inputs import Cotangents, Gradients, Residuals, Tokens
from ..tiles import vector_width
from .entry_gradients import plan_entry_gradients, plan_pair_gradients
from .prepare import prepare
from .records import Prepared, RowDots, Scaled, Sweep, TokenOperands
from .reverse_sweep import Slab, plan_reverse_sweep
from .stages import plan_hot_sums, to_operand


class _SlabScales(NamedTuple):
    """The sweeps give each slab of dv's operand a scale of its own."""

    scales: TensorSpec  # [slabs, streams, N, C]
    slab_width: int


def _make_operands(
    plan: PlanBuilder, prepared: Prepared, kept: Residuals[TensorSpec], dy: TensorSpec
) -> TokenOperands:
    """All but dv, which the sweeps fill."""
    chunking = prepared.chunking
    streams, (_, _, _, D, C, N) = chunking.streams, chunking.shape
    u = Scaled(
        plan.reshape(plan.pad(kept.u, 2, N * C), streams, N, C, D),
        plan.contiguous(plan.pad(kept.scales, 2, N * C)).view(streams, N, C),
    )
    hot_sums = None
    if prepared.hot_weights:
        hot_sums = plan.empty((streams, N - 1, chunking.hot_rows, D), chunking.operand)
        plan_hot_sums(plan, hot_sums, prepared, u.values, slice(-1))

    amax = chunking.zeros(plan, torch.float32, C)
    find_amax = chunking.kernel(
        "forward/to_operand", "find_amax", Value=dy.dtype, Operand=chunking.operand
    )
    launch = find_amax.over_warps(
        chunking.chunks * C, shape=chunking.shape, tokens=prepared.tokens, x=dy, amax=amax
    )
    plan.launch(launch)
    dv_dy = plan.empty((2, streams, N, C, D), chunking.operand)
    dy_scales = chunking.per_token(plan)
    plan.launch(to_operand(prepared, dv_dy[1].view(streams, N * C, D), dy_scales, dy, amax))
    return TokenOperands(u, hot_sums, dv_dy, dy_scales)


def _sum_over_batch(out: Tensor, d_banks: Tensor) -> None:
    torch.sum(d_banks, 0, out=out)


def _sweep_slabs(
    plan: PlanBuilder,
    d_bank: TensorSpec,
    prepared: Prepared,
    operands: TokenOperands,
    dots: RowDots,
    banks: TensorSpec,
    d_final: TensorSpec | None,
    is_packed: bool,
) -> _SlabScales:
    """Fills `d_bank`, dv's operand and `dots`."""
    B, H, S, D = banks.shape
    vec = vector_width(banks)
    slab_width = 32 * vec
    dv_scales = plan.empty((ceil_div(D, slab_width), *operands.dy_scales.shape), torch.float32)
    for i, first in enumerate(range(0, D, slab_width)):
        columns = slice(first, first + slab_width)
        out = d_bank[..., columns]
        shape = (B, H, S, out.shape[-1])
        if d_final:
            d_banks = plan.copy(plan.empty(shape, banks.dtype), d_final[..., columns])
        else:
            d_banks = plan.zeros(shape, banks.dtype)
        d_initial = plan.zeros(out.shape, torch.float32) if is_packed else None
        by_stream = d_banks.view(B * H, S, shape[-1])
        slab = Slab(columns, vec, banks[..., columns], by_stream, d_initial, dv_scales[i])
        plan_reverse_sweep(plan, prepared, operands, dots, slab)
        if d_initial:
            plan.copy(out, d_initial)
        elif out.dim() == 3 and B > 1:
            plan.call(_sum_over_batch, out, d_banks)
        else:
            plan.copy(out, d_banks.view(*out.shape))
    return _SlabScales(dv_scales, slab_width)


def _largest_over_slabs(out: Tensor, scales: Tensor) -> None:
    torch.amax(scales, 0, out=out)


def _finish_dv(
    plan: PlanBuilder, dv: TensorSpec, prepared: Prepared, operand: TensorSpec, slabs: _SlabScales
) -> TensorSpec:
    """Fills `dv`, and returns the one scale for each token that its operand then has."""
    chunking = prepared.chunking
    common_scales = chunking.per_token(plan)
    plan.call(_largest_over_slabs, common_scales, slabs.scales)
    finish = chunking.kernel("backward/finish_dv", Value=dv.dtype, Operand=chunking.operand)
    launch = finish.over_warps(
        chunking.chunks * chunking.shape.C,
        shape=chunking.shape,
        slab_width=slabs.slab_width,
        operand=operand,
        slab_scales=slabs.scales,
        common_scales=common_scales,
        dv=dv,
    )
    plan.launch(launch)
    return common_scales


def plan_scan_backward(
    plan: PlanBuilder,
    out: Gradients[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    kept: Residuals[TensorSpec],
    given: Cotangents[TensorSpec],
) -> TensorSpec:
    """Fills `out`, and returns `PairMatrices.terms_cancel`."""
    B, _, H, D = x.v.shape
    S = bank.shape[-2]
    prepared = prepare(plan, x, sequences.of_tokens, S, Sweep.BACKWARD)
    chunking = prepared.chunking
    operands = _make_operands(plan, prepared, kept, given.y)

    dots = RowDots(
        at_start=chunking.zeros(plan, torch.float32, chunking.entries, 2),
        at_end=chunking.zeros(plan, torch.float32, chunking.shape.C, chunking.writes),
    )
    banks, is_packed = plan.unit_stride(bank).expand(B, H, S, D), sequences.offsets is not None
    slabs = _sweep_slabs(plan, out.bank, prepared, operands, dots, banks, given.final, is_packed)
    dv_scales = _finish_dv(plan, out.v, prepared, operands.dv_dy[0], slabs)

    d_pairs = plan_pair_gradients(plan, prepared, operands, dv_scales)
    plan_entry_gradients(plan, out, prepared, dots, d_pairs)
    assert prepared.matrices.terms_cancel is not None
    return prepared.matrices.terms_cancel
