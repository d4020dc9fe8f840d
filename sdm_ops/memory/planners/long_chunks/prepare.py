"""Plans all of the chunked form that depends on neither the bank nor the values."""

import torch
from torch import Tensor

from ....runtime.builder import PlanBuilder
from ....runtime.cuda_kernel import WARPS_PER_BLOCK, cuda_kernel
from ....runtime.sizes import ceil_div, round_up
from ....runtime.spec import TensorSpec
from ...inputs import Tokens
from .. import tiles
from .matmul import Triangle, plan_matmul
from .records import (
    RECORD_WORDS,
    Chunking,
    ChunkShape,
    PackedEntries,
    PairMatrices,
    Prepared,
    Runs,
    SortedEntries,
    Sweep,
)

_SORT_THREADS = 512
_SORT_WORDS = 24 * 1024  # of shared memory: two blocks fit on Hopper, and one on every card
# A block of the sort takes a sixteenth of the slots, within these bounds. Narrow ranges keep the
# output of the running blocks in L2, but each block reads all the entries.
_MIN_SORT_RANGE = 4096
_MAX_SORT_RANGE = 16384


def _pack_entries(
    plan: PlanBuilder, chunking: Chunking, x: Tokens[TensorSpec], sequences: TensorSpec, first: int
) -> PackedEntries:
    packed = PackedEntries(
        tokens=chunking.table(plan, "TokenInfo", chunking.shape.C),
        slots=chunking.table(plan, "int", chunking.entries),
        weights=chunking.table(plan, "EntryWeight", chunking.entries),
        bounds=chunking.zeros(plan, torch.float32, 2, chunking.shape.C),
    )
    launch = chunking.kernel("prepare/pack_entries", **tiles.input_types(x)).over_warps(
        chunking.chunks * chunking.shape.C,
        shape=chunking.shape,
        W=x.k.shape[-1],
        R=x.q.shape[-1],
        first_token=first,
        k_idx=x.k_idx,
        k=x.k,
        beta=x.beta,
        g=x.g_per_write(),
        q_idx=x.q_idx,
        q=x.q,
        sequences=sequences,
        row_length=sequences.shape[1],
        **packed._asdict(),
    )
    plan.launch(launch)
    return packed


def _sort_entries(plan: PlanBuilder, chunking: Chunking, slots: TensorSpec) -> SortedEntries:
    S = chunking.shape.S
    slot_range = round_up(min(S, max(_MIN_SORT_RANGE, S // 16), _MAX_SORT_RANGE), _SORT_THREADS)
    staged_capacity = min(chunking.entries, _SORT_WORDS - slot_range)
    out = SortedEntries(
        entries=chunking.table(plan, "SortedEntry", chunking.entries),
        positions=chunking.table(plan, "int", chunking.entries),
        task_starts=chunking.table(plan, "int", chunking.tasks + 1),
    )
    launch = chunking.kernel("prepare/sort_entries", threads=_SORT_THREADS, THREADS=_SORT_THREADS)(
        chunking.chunks * ceil_div(S, slot_range),
        4 * (slot_range + 32 + staged_capacity),
        shape=chunking.shape,
        range=slot_range,
        staged_capacity=staged_capacity,
        slots=slots,
        sorted=out.entries,
        positions=out.positions,
        task_starts=out.task_starts,
    )
    plan.launch(launch)
    return out


def _empty_runs(plan: PlanBuilder, chunking: Chunking, sweep: Sweep) -> Runs:
    S, entries = chunking.shape.S, chunking.entries
    backward = sweep is Sweep.BACKWARD
    hot_table = 1 + 2 * chunking.groups
    latest_versions = hot_runs = None
    if chunking.has_hot_runs and (sweep is Sweep.IN_PLACE or chunking.shape.N > 1):
        hot_runs = chunking.zeros(plan, torch.int32, RECORD_WORDS["HotRuns"])
    if sweep is not Sweep.IN_PLACE and chunking.shape.N > 1:
        latest_versions = chunking.table(plan, "int", S)
        plan.call(Tensor.fill_, latest_versions, -1)
    return Runs(
        writes=chunking.table(plan, "Write", entries),
        earlier_writes=chunking.table(plan, "EarlierWrites", entries),
        updates=chunking.table(plan, "Update", entries),
        update_counts=chunking.table(plan, "int", chunking.tasks),
        hot_runs=hot_runs,
        latest_versions=latest_versions,
        versions_per_chunk=min(S, entries) if backward else 0,
        backward_entries=chunking.table(plan, "BackwardEntry", entries) if backward else None,
        extents=chunking.table(plan, "RunExtent", entries) if backward else None,
        hot_entry_groups=chunking.zeros(plan, torch.int32, hot_table) if backward else None,
        long_runs=chunking.zeros(plan, torch.int32, 1 + chunking.groups) if backward else None,
    )


def _scan_runs(
    plan: PlanBuilder,
    chunking: Chunking,
    packed: PackedEntries,
    sorted: SortedEntries,
    sweep: Sweep,
) -> Runs:
    runs = _empty_runs(plan, chunking, sweep)
    launch = chunking.kernel("prepare/scan_runs").over_warps(
        chunking.chunks * chunking.tasks,
        shape=chunking.shape,
        tokens=packed.tokens,
        weights=packed.weights,
        sorted=sorted.entries,
        task_starts=sorted.task_starts,
        writes=runs.writes,
        earlier_writes=runs.earlier_writes,
        updates=runs.updates,
        update_counts=runs.update_counts,
        latest_versions=runs.latest_versions,
        versions_per_chunk=runs.versions_per_chunk,
        backward_entries=runs.backward_entries,
        run_extents=runs.extents,
        hot_runs=runs.hot_runs,
        hot_entry_groups=runs.hot_entry_groups,
        long_runs=runs.long_runs,
    )
    plan.launch(launch)
    if runs.latest_versions:
        jobs = chunking.streams * chunking.shape.S
        launch = chunking.kernel("prepare/propagate_versions", threads=256).over_threads(
            jobs,
            shape=chunking.shape,
            tokens=packed.tokens,
            latest_versions=runs.latest_versions,
            jobs=jobs,
        )
        plan.launch(launch)
    return runs


def _invert(plan: PlanBuilder, chunking: Chunking, A: TensorSpec, overflows: TensorSpec) -> None:
    """Turns A into X = (I + A)^-1 in place, doubling the inverted diagonal blocks."""
    C, half = chunking.shape.C, tiles.MIN_CHUNK
    invert = cuda_kernel(
        "memory/long_chunks/prepare/invert_diagonal.cu",
        "invert_diagonal",
        threads=half,
        Operand=A.dtype,
    )
    plan.launch(invert(chunking.chunks * C // half, A=A, C=C, overflows=overflows))
    while half < C:
        # X21 = -X22 A21 X11, by way of the unused corner above the diagonal.
        shape = (chunking.chunks, C // (2 * half), half, half)
        strides = (C * C, 2 * half * (C + 1), C, 1)
        x11, spare, x21, x22 = (A.as_strided(shape, strides, half * i) for i in (0, 1, C, C + 1))
        lower_rows = overflows.as_strided(shape[:3], (C, 2 * half, 1), half)
        plan_matmul(plan, spare, x21, x11, Triangle.LOWER_B, overflows=lower_rows)
        plan_matmul(plan, x21, x22, spare, Triangle.LOWER_A, overflows=lower_rows, factor=-1.0)
        half *= 2


def _pair_matrices(
    plan: PlanBuilder, chunking: Chunking, packed: PackedEntries, sorted: SortedEntries, runs: Runs
) -> PairMatrices:
    C = chunking.shape.C
    term_count = C * chunking.writes if runs.extents else chunking.entries
    out = PairMatrices(
        X=chunking.empty(plan, chunking.operand, C, C),
        B=chunking.empty(plan, chunking.operand, C if chunking.reads else 0, C),
        x_overflows=chunking.per_token(plan),
        b_scales=chunking.per_token(plan),
        terms=chunking.table(plan, "GatherTerm", term_count),
        terms_cancel=plan.zeros((1,), torch.int32) if runs.extents else None,
    )
    kernel = chunking.kernel(
        "prepare/pair_matrices", Operand=chunking.operand, LONG_CHUNKS=chunking.has_hot_runs
    )
    launch = kernel.over_warps(
        chunking.chunks * C * (2 if chunking.reads else 1),
        WARPS_PER_BLOCK * C * torch.float32.itemsize,
        shape=chunking.shape,
        **packed._asdict(),
        positions=sorted.positions,
        earlier_writes=runs.earlier_writes,
        writes=runs.writes,
        latest_versions=runs.latest_versions,
        run_extents=runs.extents,
        terms=out.terms,
        A=out.X,
        B=out.B,
        b_scales=out.b_scales,
        terms_cancel=out.terms_cancel,
    )
    plan.launch(launch)
    _invert(plan, chunking, out.X, out.x_overflows)
    return out


def _collapse_hot_runs(
    plan: PlanBuilder, chunking: Chunking, tokens: TensorSpec, sorted: SortedEntries, runs: Runs
) -> TensorSpec:
    """Shortens `runs.updates`, and returns the hot runs' weights."""
    C = chunking.shape.C
    hot_weights = chunking.empty(plan, chunking.operand, chunking.hot_rows, C)
    launch = chunking.kernel("prepare/collapse_hot_runs", Operand=chunking.operand).over_warps(
        chunking.chunks * chunking.tasks,
        WARPS_PER_BLOCK * C * torch.float32.itemsize,
        shape=chunking.shape,
        capacity=chunking.hot_rows,
        tokens=tokens,
        task_starts=sorted.task_starts,
        updates=runs.updates,
        update_counts=runs.update_counts,
        hot_runs=runs.hot_runs,
        hot_weights=hot_weights,
    )
    plan.launch(launch)
    return hot_weights


def prepare(
    plan: PlanBuilder,
    x: Tokens[TensorSpec],
    sequences: TensorSpec,
    S: int,
    sweep: Sweep,
    window: range | None = None,
) -> Prepared:
    """Prepares the tokens in `window`, or all, for a bank of `S` slots."""
    B, T, H, D = x.v.shape
    window = window or range(T)
    C = tiles.chunk_size(len(window), S, x.k.shape[-1], D)
    shape = ChunkShape(H, len(window), S, D, C, ceil_div(len(window), C))
    chunking = Chunking(shape, B, *tiles.padded_entries(x), tiles.operand_dtype(x.v.dtype))

    packed = _pack_entries(plan, chunking, x, sequences, window.start)
    sorted = _sort_entries(plan, chunking, packed.slots)
    runs = _scan_runs(plan, chunking, packed, sorted, sweep)
    matrices = _pair_matrices(plan, chunking, packed, sorted, runs)
    hot_weights = runs.hot_runs and _collapse_hot_runs(plan, chunking, packed.tokens, sorted, runs)
    return Prepared(sweep, chunking, packed.tokens, sorted, runs, matrices, hot_weights)
