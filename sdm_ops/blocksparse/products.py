"""Plans the block-sparse products. csrc/blocksparse/mma.cuh explains wide sides and strips."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common import accumulation
from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.device import Card
from ..runtime.sizes import ceil_div, round_up
from ..runtime.spec import MAX_ALIGNMENT, TensorSpec
from ..runtime.tma import TensorMapSpec, tensor_map
from .device_index import plan_fill_unused, table_specs
from .index import SDD_TASK_COLUMNS, STRIP
from .inputs import MAX_SIZE, Layout

_NARROW_TILE_TIME = 0.64  # of a wide tile's, on an H100
_FLOAT32_PASSES = 6  # as in csrc/blocksparse/cp_async_loader.cuh
_TMA_TILE = 64  # a side, which lies within one block
_LARGEST_TERM = 3.38e38  # larger floats would round to infinity in bfloat16


class Problem(NamedTuple):
    """As in csrc/blocksparse/layout.cuh."""

    Z: int
    H: int
    rows: int
    columns: int
    dense: int
    dense_tiles: int
    blocks: int
    tasks: int
    entries: int
    slots: int


class _Schedule(NamedTuple):
    """The tables of a layout, or of its transpose, that one product follows."""

    rows: int  # in elements
    columns: int
    tasks: TensorSpec
    entries: TensorSpec
    splits: TensorSpec
    slots: int


def _split_float32(terms: Tensor, x: Tensor) -> None:
    """Into three bfloat16 terms, from the largest."""
    terms[0].copy_(x.clamp(-_LARGEST_TERM, _LARGEST_TERM))
    rest = x - terms[0]
    terms[1].copy_(rest)
    terms[2].copy_(rest.sub_(terms[1]))


def _operand(plan: PlanBuilder, x: TensorSpec) -> tuple[TensorSpec, bool]:
    """`x [Z, ., line, k]` as `[term, Z, ., line, k]`, and whether that is contiguous along K."""
    k_major = x.strides[-1] == 1 or x.strides[-2] != 1
    x = x if k_major else x.mT
    x = plan.pad(x, -1, round_up(x.shape[-1], 8))
    if x.dtype == torch.float32:
        terms = plan.empty((3, *x.shape), torch.bfloat16)
        plan.call(_split_float32, terms, x)
    else:
        # The kernel holds a row's pitch in 32 bits.
        terms = (plan.aligned_rows(x) if x.strides[-2] <= MAX_SIZE else plan.clone(x))[None]
    return terms if k_major else terms.mT, k_major


def _tensor_map(operand: TensorSpec, k_major: bool) -> TensorMapSpec | None:
    """If the operand has one term, and one stride steps through all its matrices."""
    by_rows = operand if k_major else operand.mT
    terms, Z, matrices, *sides = by_rows.shape
    if terms > 1 or 0 in by_rows.shape:
        return None
    joined = by_rows.try_view((Z * matrices, *sides))
    if joined is None or 0 in joined.leading_strides():
        return None
    return tensor_map(joined, _TMA_TILE, l2_promotion=128)  # a neighbouring block may be absent


def _choose_slabs(card: Card, tasks: int, wide_lines: int) -> int:
    """Whether tiles of 128 or of 256 wide lines take less time, in whole waves."""
    narrow_waves = ceil_div(tasks * ceil_div(wide_lines, 128), card.sms)
    wide_waves = ceil_div(tasks * ceil_div(wide_lines, 256), card.sms)
    return 2 if card.is_hopper and wide_waves < _NARROW_TILE_TIME * narrow_waves else 1


def _tile_counter(plan: PlanBuilder) -> TensorSpec:
    counter = plan.empty((1,), torch.int32)
    reset = cuda_kernel("blocksparse/reset_counter.cu", "reset_counter", threads=32, pdl=True)
    plan.launch(reset(1, counter=counter))
    return counter


def _plan_reduce_splits(
    plan: PlanBuilder, out: TensorSpec, parts: TensorSpec, splits: TensorSpec, problem: Problem
) -> None:
    reduce = cuda_kernel(
        "blocksparse/reduce_splits.cu",
        "reduce_splits",
        pdl=True,
        Out=out.dtype,
        OUT_WIDE_MAJOR=out.strides[-1] == 1,
    )
    count = splits.shape[0]
    blocks = problem.Z * count * STRIP * ceil_div(problem.dense, 128)
    plan.launch(
        reduce(blocks, out=out, parts=parts, split_strips=splits, count=count, problem=problem)
    )


def _plan_matmul(
    plan: PlanBuilder,
    out: TensorSpec,
    wide: TensorSpec,
    strip: TensorSpec,
    layout: Layout[TensorSpec],
    schedule: _Schedule,
    sdd: bool,
) -> None:
    card, sizes = plan.card, layout.sizes
    Z, tasks = out.shape[0], schedule.tasks.shape[0]
    dense = wide.shape[-1 if sdd else -2]
    wide_lines = SDD_TASK_COLUMNS if sdd else dense
    slabs = _choose_slabs(card, Z * tasks, wide_lines)
    problem = Problem(
        Z=Z,
        H=sizes.H,
        rows=schedule.rows,
        columns=schedule.columns,
        dense=dense,
        dense_tiles=ceil_div(wide_lines, 128 * slabs),
        blocks=sizes.blocks,
        tasks=tasks,
        entries=schedule.entries.shape[0],
        slots=schedule.slots,
    )
    tiles = Z * tasks * problem.dense_tiles

    wide_major = out.strides[-1] == 1
    parts = None
    if schedule.slots:
        order = None if wide_major else (0, 1, 3, 2)
        parts = plan.empty((Z, schedule.slots, STRIP, dense), torch.float32, order)
    wide, wide_k_major = _operand(plan, wide)
    strip, strip_k_major = _operand(plan, strip)
    wide_map, strip_map = _tensor_map(wide, wide_k_major), _tensor_map(strip, strip_k_major)
    by_tma = bool(card.is_hopper and sizes.block >= _TMA_TILE and wide_map and strip_map)
    passes = 1 if wide.shape[0] == 1 else _FLOAT32_PASSES
    has_long_sums = passes * (dense if sdd else schedule.columns) > 2**accumulation.MAX_STRETCH_BITS
    workers = min(tiles, card.sms)
    matmul = cuda_kernel(
        "blocksparse/matmul.cu",
        "blocksparse_matmul",
        threads=384,
        pdl=True,
        Value=wide.dtype,
        Out=out.dtype,
        BLOCK=sizes.block,
        SDD=sdd,
        TMA=by_tma,
        SLABS=slabs,
        WGMMA=card.is_hopper,
        WIDE_K_MAJOR=wide_k_major,
        STRIP_K_MAJOR=strip_k_major,
        OUT_WIDE_MAJOR=wide_major,
        OUT_ALIGNED=(out if wide_major else out.mT).alignment() == MAX_ALIGNMENT,
        TERMS=wide.shape[0],
        SHARED_BUDGET=card.shared_bytes,
        LONG_SUMS=has_long_sums,
        MAX_STRETCH_BITS=accumulation.MAX_STRETCH_BITS,
    )
    launch = matmul(
        workers,
        out=out,
        parts=parts,
        wide=wide,
        strip=strip,
        wide_map=wide_map if by_tma else None,
        strip_map=strip_map if by_tma else None,
        tasks=schedule.tasks,
        entries=schedule.entries,
        # sdd's tiles are all alike, so they need no balancing.
        tile_counter=_tile_counter(plan) if tiles > card.sms and not sdd else None,
        problem=problem,
        stretch_sums=(
            plan.empty((workers, 128 * slabs, STRIP), torch.float32) if has_long_sums else None
        ),
    )
    plan.launch(launch)
    if parts:
        _plan_reduce_splits(plan, out, parts, schedule.splits, problem)


def plan_sdd(
    plan: PlanBuilder, out: TensorSpec, a: TensorSpec, b: TensorSpec, layout: Layout[TensorSpec]
) -> None:
    sizes = layout.sizes
    tasks, entries, splits = table_specs(plan, layout, "sdd_tasks", "row_entries", "row_splits")
    rows, columns = sizes.rows * sizes.block, sizes.columns * sizes.block
    schedule = _Schedule(rows, columns, tasks, entries, splits, slots=0)
    _plan_matmul(plan, out, b.mT, a, layout, schedule, sdd=True)
    plan_fill_unused(plan, out, layout)


def plan_dsd(
    plan: PlanBuilder,
    out: TensorSpec,
    values: TensorSpec,
    b: TensorSpec,
    layout: Layout[TensorSpec],
    transpose: bool,
) -> None:
    sizes = layout.sizes
    rows, columns = sizes.rows * sizes.block, sizes.columns * sizes.block
    if transpose:
        names, slots = ("column_tasks", "column_entries", "column_splits"), sizes.column_slots
        values, rows, columns = values.mT, columns, rows
    else:
        names, slots = ("row_tasks", "row_entries", "row_splits"), sizes.row_slots
    tasks, entries, splits = table_specs(plan, layout, *names)
    schedule = _Schedule(rows, columns, tasks, entries, splits, slots)
    _plan_matmul(plan, out, b.mT, values, layout, schedule, sdd=False)
