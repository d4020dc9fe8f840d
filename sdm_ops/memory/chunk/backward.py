"""Plans the backward of the chunked form, from the residuals u alone.

Columns of the bank are independent, so it takes one slab of them at a time: it replays the writes,
keeping each version of a row, and then sweeps the chunks in reverse. Dot products with rows add
up over the slabs. The pairs within a chunk need only dy, dv and u, once, at the end.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import WARPS_PER_BLOCK, relaunch
from ...runtime.plan import Launch
from ...runtime.sizes import ceil_div, round_up
from ...runtime.spec import TensorSpec
from ..inputs import Gradients, Requests, Residuals, Tokens
from ..sequences import find_sequences
from ..tiles import vector_width
from .head import plan_refine_head
from .matmul import Triangle, plan_matmul
from .prepare import prepare
from .records import Prepared, Sweep
from .stages import (
    Scaled,
    initial_amax,
    plan_hot_sums,
    sequence_scales,
    to_operand,
    update_launch,
)

_HOT_WARPS = 4096  # which mostly find nothing to do
_LONG_RUN_WARPS = 8  # in a block
_TOKENS_PER_LONG_RUN_BLOCK = 8  # so that few chunks' dA and dB are in use at once, and stay in L2


class _State(NamedTuple):
    """What all the slabs share."""

    prepared: Prepared
    u: Scaled
    dv_dy: TensorSpec  # [2, streams, N, C, D] operands: the gradients at the writes and the reads
    dy_scales: TensorSpec  # [streams, N, C]
    hot_sums: TensorSpec | None  # [streams, N - 1, hot_rows, D] operands, for the replay
    start_dots: TensorSpec  # [streams, N, C * E, 2]: each sorted entry's, with its starting row
    end_dots: TensorSpec  # [streams, N, C, writes]: each write's u with its row's final gradient


class _Slab(NamedTuple):
    """Some columns of everything that has them."""

    columns: slice
    vec: int
    banks: TensorSpec  # [B, H, S, width]
    d_banks: TensorSpec  # [streams, S, width], as it stands in the reverse sweep
    d_initial: TensorSpec | None  # [H, S, width] float32, for packed documents
    dv_scales: TensorSpec  # [streams, N, C]


def _start(
    plan: PlanBuilder, prepared: Prepared, kept: Residuals[TensorSpec], dy: TensorSpec
) -> _State:
    """Cuts u into chunks again, and makes dy an operand."""
    chunking = prepared.chunking
    streams, (_, _, _, D, C, N) = chunking.streams, chunking.shape
    u = Scaled(
        plan.reshape(plan.pad(kept.u, 2, N * C), streams, N, C, D),
        plan.contiguous(plan.pad(kept.scales, 2, N * C)).view(streams, N, C),
    )
    dv_dy = plan.empty((2, streams, N, C, D), chunking.operand)
    # They lie where dv will: a slab's columns of it are found only after that slab's replay.
    if hot_sums := prepared.hot_weights and dv_dy[0, :, :-1, : chunking.hot_rows]:
        plan_hot_sums(plan, hot_sums, prepared, u.values, slice(-1))
    state = _State(
        prepared,
        u,
        dv_dy,
        hot_sums=hot_sums,
        dy_scales=chunking.per_token(plan),
        start_dots=chunking.zeros(plan, torch.float32, chunking.entries, 2),
        end_dots=chunking.zeros(plan, torch.float32, C, chunking.writes),
    )
    amax = chunking.zeros(plan, torch.float32, C)
    find_amax = chunking.kernel(
        "forward/to_operand", "find_amax", Value=dy.dtype, Operand=chunking.operand
    )
    launch = find_amax.over_warps(
        chunking.chunks * C, shape=chunking.shape, tokens=prepared.tokens, x=dy, amax=amax
    )
    plan.launch(launch)
    dy_operand = state.dv_dy[1].view(streams, N * C, D)
    plan.launch(to_operand(prepared, dy_operand, state.dy_scales, dy, amax))
    return state


def _replay_writes(plan: PlanBuilder, state: _State, slab: _Slab) -> TensorSpec | None:
    """Every version of every row."""
    prepared = state.prepared
    streams, N = prepared.chunking.streams, prepared.chunking.shape.N
    if N == 1:
        return None
    shape = (streams, (N - 1) * prepared.runs.versions_per_chunk, slab.banks.shape[-1])
    versions = plan.empty(shape, slab.banks.dtype)
    update = update_launch(prepared, slab.banks, versions, state.u.scales, slab.vec)
    for n in range(N - 1):
        u, hot_sums = (x and x[:, n, :, slab.columns] for x in (state.u.values, state.hot_sums))
        plan.launch(relaunch(update, n=n, u=u, hot_sums=hot_sums))
    return versions


def _gather_gradient(state: _State, slab: _Slab, rhs_amax: TensorSpec) -> Launch:
    chunking = state.prepared.chunking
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
        width=slab.banks.shape[-1],
        tokens=state.prepared.tokens,
        terms=state.prepared.matrices.terms,
        d_banks=slab.d_banks,
        u=None,
        u_scales=state.u.scales,
        rhs=None,
        rhs_amax=rhs_amax,
        end_dots=state.end_dots,
    )


def _bank_gradient(
    plan: PlanBuilder, state: _State, slab: _Slab, versions: TensorSpec | None
) -> list[Launch]:
    prepared, width = state.prepared, slab.banks.shape[-1]
    chunking, runs = prepared.chunking, prepared.runs
    sums_shape = (chunking.streams, chunking.groups, 32 * slab.vec)
    sums = plan.empty(sums_shape, torch.float32) if chunking.has_hot_runs else None
    shared = {
        "shape": chunking.shape,
        "n": 0,
        "width": width,
        "tokens": prepared.tokens,
        "sorted": prepared.sorted.entries,
        "entries": runs.backward_entries,
        "latest_versions": runs.latest_versions,
        "banks": slab.banks,
        "versions": versions,
        "dv_dy": None,
        "dv_scales": slab.dv_scales,
        "dy_scales": state.dy_scales,
        "hot_sums": sums,
        "hot_groups": runs.hot_entry_groups,
        "start_dots": state.start_dots,
    }
    options = {"pdl": True, "Bank": slab.banks.dtype, "Operand": chunking.operand, "VEC": slab.vec}
    launches = []
    if sums:
        warps = round_up(ceil_div(_HOT_WARPS, chunking.streams), WARPS_PER_BLOCK)
        reduce = chunking.kernel("backward/reduce_hot_gradients", **options)
        launches.append(
            reduce.over_warps(chunking.streams * warps, warps_per_stream=warps, **shared)
        )
    packed = slab.d_initial is not None
    launch = chunking.kernel("backward/bank_gradient", **options, PACKED=packed).over_warps(
        chunking.streams * chunking.tasks,
        d_banks=slab.d_banks,
        d_initial=slab.d_initial,
        task_starts=prepared.sorted.task_starts,
        **shared,
    )
    return [*launches, launch]


def _reverse_sweep(plan: PlanBuilder, state: _State, slab: _Slab) -> None:
    """Takes `slab.d_banks` from the end back to the start, and finds dv. For each chunk:

    dv = X^T (B^T dy + beta k dM')
    dM = decay dM' + q dy - k dv
    """
    prepared, width = state.prepared, slab.banks.shape[-1]
    chunking, matrices = prepared.chunking, prepared.matrices
    C, N = chunking.shape.C, chunking.shape.N
    u, dv_dy = state.u.values[..., slab.columns], state.dv_dy[..., slab.columns]
    versions = _replay_writes(plan, state, slab)

    rhs = chunking.empty(plan, torch.float32, C, width)
    scales = sequence_scales(plan, prepared, state.dy_scales, matrices.b_scales)
    plan_matmul(plan, rhs, matrices.B.mT, dv_dy[1], Triangle.UPPER_A, scales)

    rhs_amax = initial_amax(plan, prepared)
    rhs_operand = plan.empty((chunking.streams, C, width), chunking.operand)
    gather = _gather_gradient(state, slab, rhs_amax)
    first_rhs = chunking.by_token(rhs[:, 0])
    scale_rhs = to_operand(prepared, rhs_operand, slab.dv_scales, first_rhs, rhs_amax)
    bank_gradient = _bank_gradient(plan, state, slab, versions)
    for n in reversed(range(N)):
        plan.launch(relaunch(gather, n=n, u=u[:, n], rhs=rhs[:, n]))
        plan.launch(relaunch(scale_rhs, n=n, x=chunking.by_token(rhs[:, n])))
        plan_matmul(plan, dv_dy[0, :, n], matrices.X[:, n].mT, rhs_operand, Triangle.UPPER_A)
        for launch in bank_gradient:
            plan.launch(relaunch(launch, n=n, dv_dy=dv_dy[:, :, n]))
    # Packed documents' gradients are summed by now, so no one document's can be refined.
    if prepared.head and not slab.d_initial:
        scaled = dv_dy[:, :, 0], slab.dv_scales, state.dy_scales
        plan_refine_head(plan, slab.d_banks, chunking, prepared.head, *scaled)


def _sum_over_batch(out: Tensor, d_banks: Tensor) -> None:
    torch.sum(d_banks, 0, out=out)


def _sweep_slabs(
    plan: PlanBuilder,
    d_bank: TensorSpec,
    state: _State,
    banks: TensorSpec,
    d_final: TensorSpec | None,
    packed: bool,
) -> tuple[TensorSpec, int]:
    """Fills `d_bank`. Returns dv's scales, `[slabs, streams, N, C]`, and the width of a slab."""
    B, H, S, D = banks.shape
    vec = vector_width(banks)
    slab_width = 32 * vec
    dv_scales = plan.empty((ceil_div(D, slab_width), *state.dy_scales.shape), torch.float32)
    for i, first in enumerate(range(0, D, slab_width)):
        columns = slice(first, first + slab_width)
        out = d_bank[..., columns]
        shape = (B, H, S, out.shape[-1])
        if d_final:
            d_banks = plan.copy(plan.empty(shape, banks.dtype), d_final[..., columns])
        else:
            d_banks = plan.zeros(shape, banks.dtype)
        d_initial = plan.zeros(out.shape, torch.float32) if packed else None
        by_stream = d_banks.view(B * H, S, shape[-1])
        _reverse_sweep(
            plan,
            state,
            _Slab(columns, vec, banks[..., columns], by_stream, d_initial, dv_scales[i]),
        )
        if d_initial:
            plan.copy(out, d_initial)
        elif out.dim() == 3 and B > 1:
            plan.call(_sum_over_batch, out, d_banks)
        else:
            plan.copy(out, d_banks.view(*out.shape))
    return dv_scales, slab_width


def _largest_over_slabs(out: Tensor, scales: Tensor) -> None:
    torch.amax(scales, 0, out=out)


def _finish_dv(
    plan: PlanBuilder, dv: TensorSpec, state: _State, slab_scales: TensorSpec, slab_width: int
) -> TensorSpec:
    """Fills `dv`, and returns the one scale for each token that its operand then has."""
    chunking = state.prepared.chunking
    common_scales = chunking.per_token(plan)
    plan.call(_largest_over_slabs, common_scales, slab_scales)
    finish = chunking.kernel("backward/finish_dv", Value=dv.dtype, Operand=chunking.operand)
    launch = finish.over_warps(
        chunking.chunks * chunking.shape.C,
        shape=chunking.shape,
        slab_width=slab_width,
        operand=state.dv_dy,
        slab_scales=slab_scales,
        common_scales=common_scales,
        dv=dv,
    )
    plan.launch(launch)
    return common_scales


def _sum_over_writes(out: Tensor, per_write: Tensor) -> None:
    out.copy_(per_write.sum(-1))


def _pair_gradients(plan: PlanBuilder, state: _State, dv_scales: TensorSpec) -> TensorSpec:
    """dA = -dv u^T and dB = dy u^T, as `[2, streams, N, C, C]`."""
    streams, N, C, D = state.u.values.shape
    d_pairs = plan.empty((2, streams, N, C, C), torch.float32)
    # Only pairs within a sequence are read, so a row's token stands for the column's too.
    scales = plan.empty((2, streams, N, C), torch.float32)
    sequence_scales(plan, state.prepared, state.u.scales, dv_scales, -1.0, scales[0])
    sequence_scales(plan, state.prepared, state.u.scales, state.dy_scales, 1.0, scales[1])
    u = state.u.values.mT.expand(2, streams, N, D, C)
    plan_matmul(plan, d_pairs, state.dv_dy, u, Triangle.LOWER_OUT, scales)
    return d_pairs


def _long_run_gradients(plan: PlanBuilder, prepared: Prepared, d_pairs: TensorSpec) -> TensorSpec:
    """The PairSums of the entries in long runs. The others' are left uninitialised."""
    chunking, runs, C = prepared.chunking, prepared.runs, prepared.chunking.shape.C
    pair_sums = chunking.empty(plan, torch.float32, chunking.entries, 2)
    blocks_per_chunk = C // _TOKENS_PER_LONG_RUN_BLOCK
    kernel = chunking.kernel(
        "backward/long_run_gradients",
        threads=32 * _LONG_RUN_WARPS,
        Operand=chunking.operand,
        WARPS=_LONG_RUN_WARPS,
    )
    launch = kernel(
        chunking.chunks * blocks_per_chunk,
        _LONG_RUN_WARPS * C * torch.float32.itemsize,
        shape=chunking.shape,
        blocks_per_chunk=blocks_per_chunk,
        long_runs=runs.long_runs,
        entries=runs.backward_entries,
        run_extents=runs.extents,
        writes=runs.writes,
        d_pairs=d_pairs,
        pair_sums=pair_sums,
    )
    plan.launch(launch)
    return pair_sums


def _entry_gradients(
    plan: PlanBuilder, out: Gradients[TensorSpec], state: _State, d_pairs: TensorSpec
) -> None:
    """Fills the gradients of k, beta, g and q."""
    prepared = state.prepared
    chunking, runs = prepared.chunking, prepared.runs
    _, T, _, _, C, N = chunking.shape
    d_weights = chunking.zeros(plan, torch.float32, C, chunking.writes + chunking.reads)
    d_betas = chunking.zeros(plan, torch.float32, C, chunking.writes)
    d_decays = chunking.zeros(plan, torch.float32, C, chunking.writes)
    shared = {
        "shape": chunking.shape,
        "sorted": prepared.sorted.entries,
        "task_starts": prepared.sorted.task_starts,
        "entries": runs.backward_entries,
        "decay_terms": chunking.empty(plan, torch.float32, chunking.entries, 2),
    }
    pair_sums = _long_run_gradients(plan, prepared, d_pairs)
    launch = chunking.kernel("backward/entry_gradients", "weight_gradients").over_threads(
        chunking.chunks * chunking.entries,
        tokens=prepared.tokens,
        run_extents=runs.extents,
        writes=runs.writes,
        start_dots=state.start_dots,
        end_dots=state.end_dots,
        d_pairs=d_pairs,
        pair_sums=pair_sums,
        d_weights=d_weights,
        d_betas=d_betas,
        **shared,
    )
    plan.launch(launch)
    decays = chunking.kernel("backward/entry_gradients", "decay_gradients")
    plan.launch(decays.over_warps(chunking.chunks * chunking.tasks, d_decays=d_decays, **shared))

    d_weights, d_betas, d_decays = (
        chunking.by_token(x.view(chunking.streams, N * C, x.shape[-1]))[:, :T]
        for x in (d_weights, d_betas, d_decays)
    )
    W, R = out.k.shape[-1], out.q.shape[-1]
    plan.copy(out.k, d_weights[..., :W])
    plan.copy(out.q, d_weights[..., chunking.writes : chunking.writes + R])
    plan.call(_sum_over_writes, out.beta, d_betas)
    if out.g.dim() == 4:
        plan.copy(out.g, d_decays[..., :W])
    else:
        plan.call(_sum_over_writes, out.g, d_decays)


def _without_tokens(d_bank: Tensor, d_final: Tensor | None, *others: Tensor) -> None:
    for gradient in (d_bank, *others):
        gradient.zero_()
    if d_final is not None:
        d_bank.copy_(d_final.sum_to_size(d_bank.shape))


def plan_scan_backward(
    plan: PlanBuilder,
    out: Gradients[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    cu_seqlens: TensorSpec | None,
    kept: Residuals[TensorSpec],
    dy: TensorSpec,
    d_final: TensorSpec | None,
) -> None:
    if 0 in x.v.shape:
        plan.call(_without_tokens, out.bank, d_final, *out[1:])
        return
    B, _, H, D = x.v.shape
    S = bank.shape[-2]
    banks = plan.unit_stride(bank).expand(B, H, S, D)
    prepared = prepare(plan, x, find_sequences(plan, x, Requests(cu_seqlens)), S, Sweep.BACKWARD)

    state = _start(plan, prepared, kept, dy)
    packed = cu_seqlens is not None
    slab_scales, slab_width = _sweep_slabs(plan, out.bank, state, banks, d_final, packed)
    dv_scales = _finish_dv(plan, out.v, state, slab_scales, slab_width)
    _entry_gradients(plan, out, state, _pair_gradients(plan, state, dv_scales))
