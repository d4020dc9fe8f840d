"""Plans paged attention: the decode kernel, and then a merge of the requests that it split."""

from typing import NamedTuple

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.sizes import ceil_div, next_power_of_two
from ..runtime.spec import TensorSpec, dtype_or
from . import tiles
from .inputs import MAX_COUNT, Attention, is_latent
from .merge import plan_merge

_FEW_REQUESTS = 32  # times KV heads


class Batch(NamedTuple):
    """As in csrc/attention/scheduler.cuh."""

    requests: int
    tokens: int
    max_queries: int
    tile_tokens: int
    workers: int
    page_size: int
    table_size: int
    causal: int
    window: int


class Heads(NamedTuple):
    """As in csrc/attention/block.cuh."""

    kv: int
    group: int
    per_block: int
    key_size: int
    value_size: int


class _PartialResults(NamedTuple):
    """What the workers leave of the query tiles that they split."""

    parts: TensorSpec  # [workers, tokens, Hq, Dv]
    lses: TensorSpec  # [workers, tokens, Hq]
    splits: TensorSpec  # [tokens] Splits


def _partial_results(plan: PlanBuilder, batch: Batch, Hq: int, Dv: int) -> _PartialResults:
    """Tokens and workers rise together, so [worker, token] lies at worker * tile_tokens + token."""
    rows = (batch.tokens + batch.workers * batch.tile_tokens) * Hq
    scratch = plan.empty((rows * Dv + 2 * batch.tokens + rows,), torch.float32)
    shape = (batch.workers, batch.tokens, Hq)
    worker_rows = batch.tile_tokens * Hq
    return _PartialResults(
        parts=scratch.as_strided((*shape, Dv), (worker_rows * Dv, Hq * Dv, Dv, 1)),
        splits=scratch.as_strided((batch.tokens, 2), (2, 1), rows * Dv),
        lses=scratch.as_strided(shape, (worker_rows, Hq, 1), rows * Dv + 2 * batch.tokens),
    )


def plan_attention(
    plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, x: Attention[TensorSpec]
) -> None:
    tokens, Hq, D = x.q.shape
    pages, page_size, Hkv, Dv = x.v_cache.shape
    B, group = x.seq_lens.shape[0], Hq // Hkv
    max_queries = 1 if x.cu_seqlens_q is None else x.max_seqlen_q
    config = tiles.choose_config(
        plan.card,
        min(tiles.MAX_BLOCK_ROWS, max_queries * group),
        D,
        Dv,
        x.k_cache.itemsize,
        is_latent(x.k_cache, x.v_cache),
        B * Hkv <= _FEW_REQUESTS,
    )

    block_rows = config.ROWS * config.CONSUMERS
    heads_per_block = ceil_div(group, ceil_div(group, block_rows))
    blocks_per_worker = Hkv * ceil_div(group, heads_per_block)
    resident_blocks = plan.card.sms * config.BLOCKS_PER_SM
    workers = tiles.choose_workers(max(1, resident_blocks // blocks_per_worker), B)
    table = x.page_table if x.page_indptr is None else x.page_table.expand(B, *x.page_table.shape)
    batch = Batch(
        requests=B,
        tokens=tokens,
        max_queries=max_queries,
        tile_tokens=block_rows // heads_per_block,
        workers=workers,
        page_size=page_size,
        table_size=table.shape[1],
        causal=x.causal,
        window=x.window_left if x.window_left < MAX_COUNT else -1,  # past every length is none
    )
    split_kv = workers > 1 and not x.batch_invariant
    partial = _partial_results(plan, batch, Hq, Dv) if split_kv else None

    decode = cuda_kernel(
        "attention/decode.cu",
        "paged_decode",
        threads=128 * (config.CONSUMERS + 1),
        pdl=True,
        **config._asdict(),
        SPLIT_KV=split_kv,
        COPY_BYTES=min(x.k_cache.alignment(), x.v_cache.alignment()),
        Query=x.q.dtype,
        Cache=x.k_cache.dtype,
        Page=table.dtype,
        Length=x.seq_lens.dtype,
        PageOffset=dtype_or(x.page_indptr, torch.int32),
        QueryOffset=dtype_or(x.cu_seqlens_q, torch.int32),
        Sink=dtype_or(x.sinks, torch.float32),
    )
    launch = decode(
        workers * blocks_per_worker,
        q=plan.aligned_rows(x.q),
        k_cache=x.k_cache,
        v_cache=x.v_cache,
        page_table=table,
        lengths=x.seq_lens,
        page_offsets=x.page_indptr,
        query_offsets=x.cu_seqlens_q,
        sinks=x.sinks,
        k_scale=x.k_scale and x.k_scale.expand(B, Hkv),
        v_scale=x.v_scale and x.v_scale.expand(B, Hkv),
        out=out,
        lse=lse,
        parts=partial and partial.parts,
        part_lses=partial and partial.lses,
        token_splits=partial and partial.splits,
        batch=batch,
        heads=Heads(Hkv, group, heads_per_block, D, Dv),
        page_count=pages,
        scale=x.score_scale(),
        softcap=x.softcap,
    )
    plan.launch(launch)
    if partial:
        # The fewer the requests, the more parts each has, and the more groups of lanes share them.
        groups = min(8, next_power_of_two(ceil_div(workers, 4 * max(B, 1))))
        plan_merge(plan, out, lse, *partial, lanes=32 // groups)
