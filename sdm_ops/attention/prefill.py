"""Plans attention for many query rows: a schedule, a prefill kernel, and a merge of any splits."""

import torch

from ..common import accumulation
from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.dtypes import E4M3
from ..runtime.plan import Launch
from ..runtime.spec import MAX_ALIGNMENT, TensorSpec
from . import records, tiles
from .inputs import MAX_COUNT, Attention, is_latent
from .merge import plan_merge
from .portable import portable_launch
from .records import Batch, Heads
from .schedule import PartialResults, Schedule, plan_schedule

_NO_WINDOW = MAX_COUNT + 1024  # longer than the position of any row


def prefill_config(
    plan: PlanBuilder, x: Attention[TensorSpec]
) -> tiles.PrefillConfig | tiles.PortableConfig | None:
    """None where the decode kernel is the better, or the only one that can do it."""
    rows = records.max_queries(x) * records.group_size(x)
    if x.batch_invariant or rows <= tiles.MAX_DECODE_ROWS:
        return None
    D, Dv = x.q.shape[2], x.v_cache.shape[3]
    if plan.card.is_hopper:
        return tiles.prefill_config(D, Dv, is_latent(x.k_cache, x.v_cache))
    if x.k_cache.dtype == E4M3 and not plan.card.has_fp8:
        return None  # Triton has no such type there, and widens bytes slowly
    return tiles.portable_config(plan.card, D, Dv)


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
        SOFTCAP=x.softcap > 0,
        MAX_STRETCH_BITS=accumulation.MAX_STRETCH_BITS,
        SHARED_BUDGET=plan.card.shared_bytes,
    )
    return kernel(
        batch.workers,
        q=x.q,
        k_cache=x.k_cache,
        v_cache=x.v_cache,
        page_table=records.table_by_request(x),
        sinks=x.sinks,
        **records.scales_by_head(x),
        out=out,
        lse=lse,
        parts=schedule.partial and schedule.partial.parts,
        part_lses=schedule.partial and schedule.partial.lses,
        stretch_sums=stretch_sums,
        queue=schedule.queue,
        works=schedule.works,
        heads=heads,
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


def plan_prefill(
    plan: PlanBuilder,
    out: TensorSpec,
    lse: TensorSpec,
    x: Attention[TensorSpec],
    config: tiles.PrefillConfig | tiles.PortableConfig,
) -> None:
    x = x._replace(q=plan.aligned_rows(x.q))
    aligned = out if out.alignment() == MAX_ALIGNMENT else plan.empty(out.shape, out.dtype)
    heads = records.heads_of(x, tiles.heads_per_block(records.group_size(x), config.rows()))
    workers = plan.card.sms * config.blocks_per_sm()
    batch = records.batch_of(x, config.rows() // heads.per_block, workers)
    schedule = plan_schedule(plan, x, batch, heads, config.TILE_KEYS)
    stretch_sums = None
    if batch.most_keys() > 2**accumulation.MAX_STRETCH_BITS // 2:
        stretch_sums = plan.empty((batch.workers, config.stretch_floats()), torch.float32)
    work = batch, heads, schedule, stretch_sums
    if isinstance(config, tiles.PrefillConfig):
        plan.launch(_hopper_launch(plan, aligned, lse, x, config, *work))
    else:
        plan.launch(portable_launch(aligned, lse, x, config, *work))
    if schedule.partial:
        _merge_splits(plan, aligned, lse, schedule.partial, batch.tokens)
    if aligned is not out:
        plan.copy(out, aligned)
