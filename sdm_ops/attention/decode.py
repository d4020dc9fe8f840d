"""Plans attention for a few query rows: the decode kernel, and a merge of the requests it split."""

from typing import NamedTuple

import torch

from ..common import accumulation
from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.sizes import ceil_div, next_power_of_two, round_up
from ..runtime.spec import TensorSpec, dtype_or
from . import records, tiles
from .inputs import Attention, is_latent
from .merge import plan_merge
from .records import Batch, Heads

_FEW_REQUESTS = 32  # times KV heads
_MAX_STRETCH_BYTES = 128 * 2**20  # of partial results, with `batch_invariant`
_STRETCH_SOFTMAX_FLOATS = 4  # as in csrc/attention/stretches.cuh
_MERGED_COLUMNS = 4  # by a thread of merge_stretches.cu


class PartSlots(NamedTuple):
    """As in csrc/attention/decode/scheduler.cuh."""

    workers: int
    parts: int


class _PartialResults(NamedTuple):
    """What the workers leave of the query tiles that they split."""

    parts: TensorSpec  # [parts, tokens, Hq, Dv]
    softmaxes: TensorSpec  # [parts, tokens, Hq]: the first float of each
    splits: TensorSpec  # [tokens] Splits


def _partial_results(
    plan: PlanBuilder, batch: Batch, heads: Heads, count: int, softmax_floats: int
) -> _PartialResults:
    """Tokens and parts rise together, so [part, token] lies at part * tile_tokens + token."""
    Hq, Dv = heads.kv * heads.group, heads.value_size
    rows = round_up((batch.tokens + count * batch.tile_tokens) * Hq, 2)  # which aligns the Splits
    scratch = plan.empty((rows * (Dv + softmax_floats) + 2 * batch.tokens,), torch.float32)
    shape, strides = (count, batch.tokens, Hq), (batch.tile_tokens * Hq, Hq, 1)
    return _PartialResults(
        parts=scratch.as_strided((*shape, Dv), (*(Dv * step for step in strides), 1)),
        softmaxes=scratch.as_strided(shape, tuple(softmax_floats * x for x in strides), rows * Dv),
        splits=scratch.as_strided((batch.tokens, 2), (2, 1), rows * (Dv + softmax_floats)),
    )


def _stretch_slots(batch: Batch, heads: Heads) -> tuple[PartSlots, int]:
    """For `batch_invariant`. Also gives how many slots there are, which may be none."""
    parts = tiles.invariant_stretches(batch.most_keys())
    row_bytes = heads.kv * heads.group * heads.value_size * torch.float32.itemsize
    room = _MAX_STRETCH_BYTES // row_bytes - batch.tokens
    wanted = min(batch.workers - 1, batch.tokens) if parts > 1 else 0
    count = max(0, min(wanted, room // (parts * batch.tile_tokens)))
    workers = 1 if count == wanted else ceil_div(batch.workers, count + 1)
    return PartSlots(workers, parts), count


def _merge_stretches(
    plan: PlanBuilder,
    out: TensorSpec,
    lse: TensorSpec,
    partial: _PartialResults,
    sinks: TensorSpec | None,
) -> None:
    tokens, heads, size = out.shape
    merge = cuda_kernel(
        "attention/decode/merge_stretches.cu",
        "merge_stretches",
        pdl=True,
        INVARIANT=True,
        MAX_STRETCH_BITS=accumulation.MAX_STRETCH_BITS,
        Query=out.dtype,
        Sink=dtype_or(sinks, torch.float32),
    )
    launch = merge.over_threads(
        out.numel() // _MERGED_COLUMNS,
        parts=partial.parts,
        softmaxes=partial.softmaxes,
        token_splits=partial.splits,
        sinks=sinks,
        out=out,
        lse=lse,
        tokens=tokens,
        heads=heads,
        size=size,
    )
    plan.launch(launch)


def plan_decode(
    plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, x: Attention[TensorSpec]
) -> None:
    pages, _, Hkv, Dv = x.v_cache.shape
    B, group, max_queries = x.seq_lens.shape[0], records.group_size(x), records.max_queries(x)
    config = tiles.decode_config(
        plan.card,
        min(tiles.MAX_BLOCK_ROWS, max_queries * group),
        x.q.shape[2],
        Dv,
        x.k_cache.itemsize,
        is_latent(x.k_cache, x.v_cache),
        B * Hkv <= _FEW_REQUESTS,
    )
    block_rows = config.ROWS * config.CONSUMERS
    heads = records.heads_of(x, ceil_div(group, ceil_div(group, block_rows)))
    resident_blocks = plan.card.sms * config.BLOCKS_PER_SM
    workers = tiles.choose_workers(max(1, resident_blocks // heads.blocks()), B)
    blocks = workers * heads.blocks()
    batch = records.batch_of(x, max(1, min(block_rows // heads.per_block, max_queries)), workers)

    slots, partial, totals = PartSlots(1, 1), None, None
    if x.batch_invariant:
        slots, count = _stretch_slots(batch, heads)
        if count:
            count *= slots.parts
            partial = _partial_results(plan, batch, heads, count, _STRETCH_SOFTMAX_FLOATS)
    elif workers > 1:
        partial = _partial_results(plan, batch, heads, workers, 1)
    if x.batch_invariant or batch.most_keys() > 2**accumulation.MAX_STRETCH_BITS:
        columns = 64 * round_up(config.V_BLOCKS, config.CONSUMERS)
        totals = plan.empty((blocks, block_rows * columns), torch.float32)

    decode = cuda_kernel(
        "attention/decode/decode.cu",
        "paged_decode",
        threads=128 * (config.CONSUMERS + 1),
        pdl=True,
        **config._asdict(),
        LEAST_SHARED=plan.card.shared_bytes_each(config.BLOCKS_PER_SM + 1) + 1,
        SPLIT_KV=partial is not None,
        INVARIANT=x.batch_invariant,
        MAX_STRETCH_BITS=accumulation.MAX_STRETCH_BITS,
        COPY_BYTES=min(x.k_cache.alignment(), x.v_cache.alignment()),
        **records.operand_types(x),
        **records.request_types(x),
    )
    launch = decode(
        blocks,
        q=plan.aligned_rows(x.q),
        k_cache=x.k_cache,
        v_cache=x.v_cache,
        page_table=records.table_by_request(x),
        **records.request_arguments(x),
        **records.scales_by_head(x),
        sinks=x.sinks,
        out=out,
        lse=lse,
        parts=partial and partial.parts,
        part_softmaxes=partial and partial.softmaxes,
        token_splits=partial and partial.splits,
        totals=totals,
        batch=batch,
        slots=slots,
        heads=heads,
        page_count=pages,
        scale=x.score_scale(),
        softcap=x.softcap,
    )
    plan.launch(launch)
    if partial and x.batch_invariant:
        _merge_stretches(plan, out, lse, partial, x.sinks)
    elif partial:
        # The fewer the requests, the more parts each has, and the more groups of lanes share them.
        groups = min(8, next_power_of_two(ceil_div(workers, 4 * max(B, 1))))
        plan_merge(plan, out, lse, *partial, lanes=32 // groups)
