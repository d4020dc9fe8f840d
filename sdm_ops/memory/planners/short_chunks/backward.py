"""Plans the backward over short chunks. csrc/memory/short_chunks/backward.cu has the method."""

from typing import NamedTuple

import torch

from ....common.sequences import Sequences
from ....runtime.builder import PlanBuilder
from ....runtime.spec import TensorSpec
from ...inputs import Cotangents, Gradients, Residuals, Tokens, Writes
from . import banks
from .forward import Outputs, plan_training_sweep
from .prepare import prepare
from .sweeps import Sweep, plan_fill_unowned


class _Values(NamedTuple):
    """As in backward.cu."""

    u: TensorSpec
    dy: TensorSpec
    dv: TensorSpec


class _Banks(NamedTuple):
    """As in backward.cu."""

    initial: TensorSpec
    d_final: TensorSpec | None
    d_initial: TensorSpec


class _Scratch(NamedTuple):
    """As in backward.cu."""

    rows: TensorSpec
    dots: TensorSpec
    minus_dv: TensorSpec


class _SlabSums(NamedTuple):
    """As in slab_sums.cuh."""

    d_weights: TensorSpec
    d_decays: TensorSpec
    d_betas: TensorSpec


class _WeightGradients(NamedTuple):
    """As in sum_slabs.cu."""

    k: TensorSpec
    q: TensorSpec
    g: TensorSpec
    beta: TensorSpec
    W: int
    R: int


def _per_slab(plan: PlanBuilder, sweep: Sweep, width: int) -> TensorSpec:
    B, T, H, *_ = sweep.prepared.shape
    return plan.empty((sweep.slabs, H, B, T, width), torch.float32)


def _sum_slabs(
    plan: PlanBuilder, out: Gradients[TensorSpec], sweep: Sweep, sums: _SlabSums
) -> None:
    chunking, shape, sequences, _ = sweep.prepared
    kernel = chunking.kernel(
        "sum_slabs",
        "sum_slabs",
        DECAY_PER_WRITE=out.g.dim() == 4,
        Key=out.k.dtype,
        Query=out.q.dtype,
        Gate=out.g.dtype,
        Beta=out.beta.dtype,
    )
    launch = kernel.over_warps(
        shape.B * shape.T * shape.H,
        shape=shape,
        sequences=sequences.of_tokens,
        slabs=sweep.slabs,
        sums=sums,
        out=_WeightGradients(out.k, out.q, out.g, out.beta, out.k.shape[-1], out.q.shape[-1]),
    )
    plan.launch(launch)


def _plan_sweeps(
    plan: PlanBuilder,
    out: Gradients[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    u: TensorSpec,
    given: Cotangents[TensorSpec],
    wanted: TensorSpec | None,
) -> None:
    """Fills `out`, but for the rows of padding. banks.py explains `wanted`."""
    (B, _, H, D), S = x.v.shape, bank.shape[-2]
    prepared = prepare(plan, x, sequences, S, backward=True)
    sweep = Sweep.for_training(plan.card, prepared, is_rare=wanted is not None)
    chunking, decay_per_write = prepared.chunking, x.g.dim() == 4

    # Where sequences share a bank, each worker or each row has a gradient of its own for it.
    is_shared = bank.dim() == 3
    sums_sequences = sequences.offsets is not None or (
        is_shared and sweep.workers < B and not given.final
    )
    if sums_sequences:
        d_initial = plan.empty((sweep.workers, H, S, D), torch.float32)
    elif is_shared and B > 1:
        d_initial = plan.empty((B, H, S, D), bank.dtype)
    else:
        d_initial = out.bank.view(B, H, S, D)
    banks.plan_sum(plan, d_initial, given.final and given.final[None], wanted)

    sums = _SlabSums(
        d_weights=_per_slab(plan, sweep, chunking.entries),
        d_decays=_per_slab(plan, sweep, chunking.writes if decay_per_write else 1),
        d_betas=_per_slab(plan, sweep, 1),
    )
    sweep.launch(
        plan,
        "backward",
        "sweep_backward",
        {
            "Value": x.v.dtype,
            "BankGradient": d_initial.dtype,
            "SUM_SEQUENCES": sums_sequences,
            "DECAY_PER_WRITE": decay_per_write,
        },
        values=_Values(plan.aligned_rows(u).permute(0, 2, 1, 3), plan.aligned_rows(given.y), out.v),
        banks=_Banks(
            initial=banks.rounded(plan, bank, x.v.dtype, B, wanted),
            d_final=given.final and banks.rounded(plan, given.final, x.v.dtype, B, wanted),
            d_initial=d_initial,
        ),
        scratch=_Scratch(
            rows=sweep.scratch_rows(plan),
            dots=plan.empty((sweep.blocks, S), torch.float32),
            minus_dv=_per_slab(plan, sweep, sweep.slab_columns),
        ),
        sums=sums,
    )
    _sum_slabs(plan, out, sweep, sums)
    if d_initial.buffer != out.bank.buffer:
        banks.plan_sum(plan, out.bank[None], d_initial[:, None], wanted)


def plan_scan_backward(
    plan: PlanBuilder,
    out: Gradients[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    kept: Residuals[TensorSpec],
    given: Cotangents[TensorSpec],
) -> None:
    _plan_sweeps(plan, out, bank, x, sequences, kept.u, given, None)
    if sequences.offsets is not None:
        for gradient in out[1:]:
            rows = gradient if gradient.dim() == 4 else gradient[..., None]
            plan_fill_unowned(plan, rows, sequences)


def plan_repeat_if(
    plan: PlanBuilder,
    wanted: TensorSpec,
    out: Gradients[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    given: Cotangents[TensorSpec],
) -> None:
    """Replaces `out` by the gradients over short chunks, if the GPU finds `wanted` not to be 0.

    Otherwise every token counts as padding, and each launch ends at once.
    """
    B, T, H, D = x.v.shape
    sequences = sequences.only_if(plan, wanted)
    u, writes = plan.empty((B, H, T, D), torch.float16), Writes(*x[:5]).as_tokens()
    plan_training_sweep(plan, Outputs(None, u), bank, writes, sequences, wanted)
    _plan_sweeps(plan, out, bank, x, sequences, u, given, wanted)
