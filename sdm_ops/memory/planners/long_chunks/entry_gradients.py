"""Plans the last stage of the backward over long chunks: the gradients of k, q, beta and g.

An entry's weight acts in two ways: on a row at one end of its chunk, and on the other entries of
its run. The reverse sweep has found the dot products with those rows. What is left are the pairs
of entries, whose gradients are those of the matrices A and B.
"""

import torch
from torch import Tensor

from ....runtime.builder import PlanBuilder
from ....runtime.spec import TensorSpec
from ...inputs import Gradients
from .matmul import Triangle, plan_matmul
from .records import Prepared, RowDots, TokenOperands
from .stages import sequence_scales

_LONG_RUN_WARPS = 8  # in a block
_TOKENS_PER_LONG_RUN_BLOCK = 8  # so that few chunks' dA and dB are in use at once, and stay in L2


def plan_pair_gradients(
    plan: PlanBuilder, prepared: Prepared, operands: TokenOperands, dv_scales: TensorSpec
) -> TensorSpec:
    """dA = -dv u^T and dB = dy u^T, as `[2, streams, N, C, C]`."""
    u = operands.u
    streams, N, C, D = u.values.shape
    d_pairs = plan.empty((2, streams, N, C, C), torch.float32)
    # Only pairs within a sequence are read, so a row's token stands for the column's too.
    scales = plan.empty((2, streams, N, C), torch.float32)
    sequence_scales(plan, prepared, u.scales, dv_scales, -1.0, scales[0])
    sequence_scales(plan, prepared, u.scales, operands.dy_scales, 1.0, scales[1])
    u_columns = u.values.mT.expand(2, streams, N, D, C)
    plan_matmul(plan, d_pairs, operands.dv_dy, u_columns, Triangle.LOWER_OUT, scales)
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


def _sum_over_writes(out: Tensor, per_write: Tensor) -> None:
    out.copy_(per_write.sum(-1))


def plan_entry_gradients(
    plan: PlanBuilder,
    out: Gradients[TensorSpec],
    prepared: Prepared,
    dots: RowDots,
    d_pairs: TensorSpec,
) -> None:
    """Fills the gradients of k, beta, g and q."""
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
        start_dots=dots.at_start,
        end_dots=dots.at_end,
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
