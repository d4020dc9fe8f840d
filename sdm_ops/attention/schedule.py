"""Plans the launch that cuts a prefill into work items, and the room for what is split."""

from typing import NamedTuple

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.sizes import round_up
from ..runtime.spec import TensorSpec
from . import records
from .inputs import Attention
from .records import Batch, Heads
from .widening import Widened

WORK_WORDS = 12  # of a TileWork in csrc/attention/prefill/work.cuh

# For each worker: query tiles of partial results, and items beyond those of whole tiles. Four waves
# of parts keep at least four fifths of the SMs busy.
_PARTS_PER_WORKER = 4
_EXTRA_ITEMS_PER_WORKER = 8
_MIN_SPLIT_KEYS = 512  # fewer take less time than a merge does


class SplitCapacity(NamedTuple):
    """As in csrc/attention/prefill/split_choice.cuh."""

    parts: int
    tiles: int


class PartialResults(NamedTuple):
    """Of the query tiles whose keys are split."""

    parts: TensorSpec  # [parts, Hq, Dv]
    lses: TensorSpec  # [parts, Hq]
    splits: TensorSpec  # [parts / 2] Splits
    tokens: TensorSpec  # [1 + parts / 2]: how many are split, and which


class Schedule(NamedTuple):
    queue: TensorSpec  # WorkQueue
    works: TensorSpec  # [the most there can be] TileWork
    partial: PartialResults | None = None
    widened: Widened = Widened()


def _may_split(batch: Batch, heads: Heads) -> bool:
    """Whether any request can be long against a worker's share, were it only of the new keys."""
    longest, own_keys = batch.most_keys(), batch.tokens // (2 * max(batch.requests, 1))
    if batch.window >= 0:
        longest, own_keys = min(longest, batch.window), min(own_keys, batch.window)
    least_share = batch.tokens // batch.tile_tokens * heads.blocks() * own_keys // batch.workers
    return longest > max(_MIN_SPLIT_KEYS, least_share // 2)


def _partial_results(plan: PlanBuilder, heads: Heads, parts: int) -> PartialResults:
    Hq, Dv, tokens = heads.kv * heads.group, heads.value_size, parts // 2
    scratch = plan.empty((parts * Hq * (Dv + 1) + 3 * tokens + 1,), torch.float32)
    lists = parts * Hq * (Dv + 1)
    return PartialResults(
        parts=scratch.as_strided((parts, Hq, Dv), (Hq * Dv, Dv, 1)),
        lses=scratch.as_strided((parts, Hq), (Hq, 1), parts * Hq * Dv),
        splits=scratch.as_strided((tokens, 2), (2, 1), lists),
        tokens=scratch.as_strided((1 + tokens,), (1,), lists + 2 * tokens).bitcast(torch.int32),
    )


def plan_schedule(
    plan: PlanBuilder, x: Attention[TensorSpec], batch: Batch, heads: Heads, tile_keys: int,
    widened: Widened,
) -> Schedule:  # fmt: skip
    capacity, partial = SplitCapacity(0, 0), None
    if not x.batch_invariant and _may_split(batch, heads):
        parts = _PARTS_PER_WORKER * batch.workers * batch.tile_tokens // heads.blocks()
        extra_tiles = _EXTRA_ITEMS_PER_WORKER * batch.workers // heads.blocks()
        capacity = SplitCapacity(round_up(parts + 1, 2), extra_tiles)
        partial = _partial_results(plan, heads, capacity.parts)
    query_tiles = min(batch.tokens, batch.tokens // batch.tile_tokens + batch.requests + 1)
    table = plan.empty((1 + query_tiles + capacity.tiles, WORK_WORDS), torch.int32)
    schedule = Schedule(table[0], table[1:], partial, widened)

    kernel = cuda_kernel(
        "attention/prefill/schedule.cu",
        "schedule_prefill",
        threads=1024,
        pdl=True,
        TILE_KEYS=tile_keys,
        **records.request_types(x),
    )
    launch = kernel(
        1,
        **records.request_arguments(x),
        queue=schedule.queue,
        works=schedule.works,
        split_tokens=partial and partial.tokens,
        token_splits=partial and partial.splits,
        sizes=batch,
        capacity=capacity,
        widening=widened.rule,
        head_blocks=heads.blocks(),
    )
    plan.launch(launch)
    return schedule
