"""Plans the order of attention's work. csrc/blocksparse/attention/items.cuh has its records."""

from typing import NamedTuple

import torch

from ..common import accumulation
from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec
from .device_index import table_specs
from .index import STRIP
from .inputs import Attention

ITEM_WORDS = 8
_LEAST_SHARE = 1024  # streamed lines: a shorter one costs more to merge than it saves


class Pass(NamedTuple):
    Z: int
    heads: int
    streamed_heads: int
    layout_heads: int
    strips: int
    entries: int
    streamed_blocks: int


class Lengths(NamedTuple):
    """As in csrc/blocksparse/attention/producer.cuh."""

    own: int
    streamed: int
    size: int
    causal: int


class Schedule(NamedTuple):
    """Of one pass."""

    sizes: Pass
    lengths: Lengths
    queue: TensorSpec  # ItemQueue
    items: TensorSpec  # [the most items] Item
    ranges: TensorSpec  # [layout_heads * strips] EntryRange
    entries: TensorSpec
    slots: int  # the most shares

    def workers(self, plan: PlanBuilder) -> int:
        return min(plan.card.sms, self.items.shape[0])

    def shares(self, plan: PlanBuilder, *sizes: int) -> TensorSpec | None:
        """Room for a result of each share's rows."""
        return plan.empty((self.slots, STRIP, *sizes), torch.float32) if self.slots else None


def plan_schedule(
    plan: PlanBuilder, x: Attention[TensorSpec], owns_keys: bool, sums_in_stretches: bool = False
) -> Schedule:
    """`sums_in_stretches` says that the kernel keeps long sums accurate by itself."""
    (Z, Hq, M, D), (_, Hkv, N, _), block = x.q.shape, x.k.shape, x.layout.sizes.block
    own, streamed, side = (N, M, "column") if owns_keys else (M, N, "row")
    heads = Hkv if owns_keys else Hq
    tasks, entries = table_specs(plan, x.layout, f"{side}_tasks", f"{side}_entries")
    H, strips = x.layout.sizes.H, ceil_div(own, STRIP)
    sizes = Pass(Z, heads, Hq // heads, H, strips, entries.shape[0], ceil_div(streamed, block))

    # A strip is cut if it alone would outlast an SM's fair part of all, or if it is too long a sum
    # for the tensor cores.
    total, count = Z * Hq // H * sizes.entries, Z * heads * strips
    longest = max(ceil_div(total, plan.card.sms), _LEAST_SHARE // block)
    if not sums_in_stretches:
        longest = min(longest, 2**accumulation.MAX_STRETCH_BITS // block)
    longest_possible = sizes.streamed_heads * sizes.streamed_blocks
    slots = 2 * total // longest if longest_possible > longest else 0
    schedule = Schedule(
        sizes,
        Lengths(own, streamed, D, x.causal),
        queue=plan.empty((3,), torch.int32),
        items=plan.empty((count + slots, ITEM_WORDS), torch.int32),
        ranges=plan.empty((H * strips, 2), torch.int32),
        entries=entries,
        slots=slots,
    )
    kernel = cuda_kernel(
        "blocksparse/attention/schedule.cu", "schedule_items", threads=1024, pdl=True
    )
    launch = kernel(
        1,
        sizes=sizes,
        tasks=tasks,
        task_count=tasks.shape[0],
        longest=min(longest, longest_possible + 1),
        slots=slots,
        workers=schedule.workers(plan),
        entries_per_worker=(total + count) / plan.card.sms,
        ranges=schedule.ranges,
        items=schedule.items,
        queue=schedule.queue,
    )
    plan.launch(launch)
    return schedule


def plan_merge(
    plan: PlanBuilder,
    schedule: Schedule,
    out: TensorSpec,
    shares: TensorSpec | None,
    lse: TensorSpec | None = None,
    share_lses: TensorSpec | None = None,
) -> None:
    kernel = cuda_kernel(
        "blocksparse/attention/merge_shares.cu", "merge_shares", pdl=True, Value=out.dtype
    )
    launch = kernel.over_warps(
        schedule.slots * STRIP,
        queue=schedule.queue,
        items=schedule.items,
        shares=shares,
        share_lses=share_lses,
        out=out,
        lse=lse,
        rows=out.shape[2],
        size=out.shape[3],
    )
    plan.launch(launch)
