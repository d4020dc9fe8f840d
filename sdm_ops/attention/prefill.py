"""Plans attention for many query rows: a schedule, a prefill kernel, and a merge of any splits."""

from collections.abc import Iterator

import torch

from ..common import accumulation
from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.dtypes import E4M3, HALVES
from ..runtime.plan import Launch
from ..runtime.spec import MAX_ALIGNMENT, TensorSpec
from . import records, tiles
from .decode import plan_decode
from .inputs import MAX_COUNT, Attention, is_latent
from .merge import plan_merge
from .portable import portable_launch
from .records import Batch, Heads
from .schedule import PartialResults, Schedule, plan_schedule
from .widening import Widened, plan_widening

_NO_WINDOW = MAX_COUNT + 1024  # longer than the position of any row


Config = tiles.PrefillConfig | tiles.PortableConfig
_MIN_INVARIANT_ROWS = 512  # of a request and KV head
_INVARIANT_SPEED_UP = 4  # of one block, over the decode kernel's


def tile_config(plan: PlanBuilder, x: Attention[TensorSpec]) -> Config | None:
    D, Dv = x.q.shape[2], x.v_cache.shape[3]
    if plan.card.is_hopper and x.q.dtype in HALVES:
        return tiles.prefill_config(D, Dv, is_latent(x.k_cache, x.v_cache), x.batch_invariant)
    return tiles.portable_config(plan.card, D, Dv, x.q.itemsize)


def suits_prefill(plan: PlanBuilder, x: Attention[TensorSpec]) -> bool:
    """False where the decode kernel is the better, or the only one that can do it."""
    rows = records.max_queries(x) * records.group_size(x)
    if rows <= tiles.MAX_DECODE_ROWS or (config := tile_config(plan, x)) is None:
        return False
    is_usual = max(x.q.shape[2], x.v_cache.shape[3]) <= tiles.MAX_USUAL_HEAD
    is_fp8 = x.k_cache.dtype == E4M3
    if x.batch_invariant:
        # Both kernels give the same bits. This one splits no keys, so it needs many tiles.
        items = x.q.shape[0] * x.q.shape[1] // config.rows()
        is_quicker = rows >= _MIN_INVARIANT_ROWS and items * _INVARIANT_SPEED_UP >= plan.card.sms
        return plan.card.is_hopper and is_usual and not is_fp8 and is_quicker
    # Before sm_89, Triton has no e4m3, and widens bytes slowly.
    return plan.card.is_hopper or (is_usual and (plan.card.has_fp8 or not is_fp8))


def by_columns(
    plan: PlanBuilder, out: TensorSpec, x: Attention[TensorSpec]
) -> Iterator[tuple[TensorSpec, Attention[TensorSpec], Config]]:
    """Wide values take several launches, each of which finds the scores again."""
    config = tile_config(plan, x)
    assert config is not None
    if out.shape[2] <= config.columns():
        yield out, x, config
        return
    for first in range(0, out.shape[2], config.columns()):
        columns = slice(first, first + config.columns())
        yield from by_columns(plan, out[..., columns], x._replace(v_cache=x.v_cache[..., columns]))


def _e4m3_span(x: Attention[TensorSpec], config: tiles.PrefillConfig) -> int:
    """As E4M3_SPAN in the kernel, which takes two blocks at once to copy 16 elements."""
    is_even = config.K_BLOCKS % 2 == config.V_BLOCKS % 2 == 0
    is_aligned = x.k_cache.alignment() == x.v_cache.alignment() == MAX_ALIGNMENT
    return 16 if x.k_cache.dtype == E4M3 and is_even and is_aligned else 8


def _hopper_launch(
    plan: PlanBuilder,
    out: TensorSpec,
    lse: TensorSpec,
    x: Attention[TensorSpec],
    config: tiles.PrefillConfig,
    batch: Batch,
    heads: Heads,
    schedule: Schedule,
    stretch_sums: TensorSpec | None,
) -> Launch:
    kernel = cuda_kernel(
        "attention/prefill/prefill.cu",
        "paged_prefill",
        threads=128 * (config.CONSUMERS + 1),
        pdl=True,
        **config._asdict(),
        **records.operand_types(x),
        GROUP=heads.group,
        PER_BLOCK=heads.per_block,
        PAGE_SIZE=batch.fixed_page_size(),
        SOFTCAP=x.softcap > 0,
        INVARIANT=x.batch_invariant,
        E4M3_SPAN=_e4m3_span(x, config),
        MAX_STRETCH_BITS=accumulation.MAX_STRETCH_BITS,
        SHARED_BUDGET=plan.card.shared_bytes,
    )
    return kernel(
        batch.workers,
        q=x.q,
        k_cache=x.k_cache,
        v_cache=x.v_cache,
        page_table=records.table_by_request(x),
        widened_keys=schedule.widened.keys,
        widened_values=schedule.widened.values,
        sinks=x.sinks,
        **records.scales_by_head(x),
        out=out,
        lse=lse,
        parts=schedule.partial and schedule.partial.parts,
        part_lses=schedule.partial and schedule.partial.lses,
        stretch_sums=stretch_sums,
        queue=schedule.queue,
        works=schedule.works,
        given=heads,
        page_count=x.k_cache.shape[0],
        page_size=batch.page_size,
        window=batch.window if batch.window >= 0 else _NO_WINDOW,
        scale=x.score_scale(),
        softcap=x.softcap,
    )


def _merge_splits(
    plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, partial: PartialResults, tokens: int
) -> None:
    """A token's parts are neighbours, and its Splits say where, so tokens have a stride of 0."""
    count, Hq, Dv = partial.parts.shape
    tokens = min(tokens, partial.splits.shape[0])
    parts = partial.parts[:, None].expand(count, tokens, Hq, Dv)
    lses = partial.lses[:, None].expand(count, tokens, Hq)
    # The fewer the tokens, the more parts each has, and the more groups of lanes share them.
    lanes = 8 if count > 32 * tokens else 32
    plan_merge(plan, out, lse, parts, lses, partial.splits, partial.tokens, lanes)


def share_out(plan: PlanBuilder, x: Attention[TensorSpec], config: Config) -> tuple[Batch, Heads]:
    heads = records.heads_of(x, tiles.heads_per_block(records.group_size(x), config.rows()))
    workers = plan.card.sms * config.blocks_per_sm()
    return records.batch_of(x, config.rows() // heads.per_block, workers), heads


def plan_items(
    plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, x: Attention[TensorSpec], config: Config,
    batch: Batch, heads: Heads, schedule: Schedule, most_keys: int,
) -> None:  # fmt: skip
    """Launches the kernel that works through the schedule."""
    stretch_sums = None
    if x.batch_invariant or most_keys > 2**accumulation.MAX_STRETCH_BITS // 2:
        stretch_sums = plan.empty((batch.workers, config.stretch_floats()), torch.float32)
    work = batch, heads, schedule, stretch_sums
    if isinstance(config, tiles.PrefillConfig):
        plan.launch(_hopper_launch(plan, out, lse, x, config, *work))
    else:
        plan.launch(portable_launch(out, lse, x, config, *work))


def plan_prefill(
    plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, x: Attention[TensorSpec]
) -> None:
    x = x._replace(q=plan.aligned_rows(x.q))
    aligned = out if out.alignment() == MAX_ALIGNMENT else plan.empty(out.shape, out.dtype)
    for columns, part, config in by_columns(plan, aligned, x):
        batch, heads = share_out(plan, part, config)
        may_widen = isinstance(config, tiles.PrefillConfig) and not config.MLA
        widened = plan_widening(plan, part, batch, heads) if may_widen else Widened()
        schedule = plan_schedule(plan, part, batch, heads, config.TILE_KEYS, widened)
        plan_items(plan, columns, lse, part, config, batch, heads, schedule, batch.most_keys())
        if schedule.partial:
            _merge_splits(plan, columns, lse, schedule.partial, batch.tokens)
    if aligned is not out:
        plan.copy(out, aligned)


def plan_attention(
    plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, x: Attention[TensorSpec]
) -> None:
    """By whichever kernel suits the call."""
    (plan_prefill if suits_prefill(plan, x) else plan_decode)(plan, out, lse, x)
