"""Launches the attention kernels."""

import torch
from torch import Tensor

from ..runtime import cuda
from ..runtime.cuda import Launch, kernel, warps
from ..runtime.sizes import aligned_rows, alignment, ceil_div, power_of_two
from . import tiles
from .inputs import MAX_COUNT, Call, is_latent

_MERGING_WARPS = 8192


def _type_of(x: Tensor | None, default: torch.dtype) -> torch.dtype:
    return default if x is None else x.dtype


def _expanded(rows: int, heads: int, *scales: Tensor | None) -> list[Tensor | None]:
    return [None if scale is None else scale.expand(rows, heads) for scale in scales]


def attention(out: Tensor, lse: Tensor, x: Call) -> None:
    (tokens, Hq, D), (pages, page_size, Hkv, Dv) = x.q.shape, x.v_cache.shape
    B, group, card = len(x.seq_lens), Hq // Hkv, cuda.card(x.q.device)
    queries = 1 if x.cu_seqlens_q is None else x.max_seqlen_q
    latent = is_latent(x.k_cache, x.v_cache)
    config = tiles.choose(
        card, min(128, queries * group), D, Dv, x.k_cache.itemsize, latent, B * Hkv <= 32
    )
    rows = config.ROWS * config.GROUPS
    block_heads = ceil_div(group, ceil_div(group, rows))
    members, item_tokens = Hkv * ceil_div(group, block_heads), rows // block_heads
    teams = tiles.teams(max(1, card.sms * config.BLOCKS // members), B)
    whole = x.batch_invariant or teams == 1

    parts = part_lses = routes = None
    if not whole:
        # Tokens and teams rise together, so [team, token] can lie at team * item_tokens + token.
        space = tokens + teams * item_tokens
        parts = lse.new_empty(space, Hq, Dv).unfold(0, tokens, item_tokens).movedim(-1, 1)
        part_lses = lse.new_empty(space, Hq).unfold(0, tokens, item_tokens).movedim(-1, 1)
        routes = lse.new_empty(tokens, 2, dtype=torch.int32)

    table = x.page_table if x.page_indptr is None else x.page_table.expand(B, -1)
    # A window past every possible length is no window.
    window = x.window_left if x.window_left < MAX_COUNT else -1
    kernel(
        "attention/attend.cu",
        "attend",
        **config._asdict(),
        WHOLE=whole,
        COPY=min(alignment(x.k_cache), alignment(x.v_cache)),
        Query=x.q.dtype,
        Cache=x.k_cache.dtype,
        Page=table.dtype,
        Length=x.seq_lens.dtype,
        PageOffset=_type_of(x.page_indptr, torch.int32),
        QueryOffset=_type_of(x.cu_seqlens_q, torch.int32),
        Sink=_type_of(x.sinks, torch.float32),
    )(
        Launch(teams * members, 128 * (config.GROUPS + 1), config.SHARED_BYTES, early=True),
        *(aligned_rows(x.q), x.k_cache, x.v_cache, table, x.seq_lens, x.page_indptr),
        *(x.cu_seqlens_q, x.sinks, *_expanded(B, Hkv, x.k_scale, x.v_scale)),
        *(out, lse, parts, part_lses, routes),
        (B, tokens, queries, item_tokens, teams, page_size, table.shape[1], x.causal, window),
        *((Hkv, group, block_heads, D, Dv, pages), x.score_scale(), x.softcap),
    )
    if parts is not None and part_lses is not None:
        # The fewer the requests, the more parts each has, and the more lanes share them.
        groups = min(8, power_of_two(ceil_div(teams, 4 * max(B, 1))))
        merge(out, lse, parts, part_lses, routes, 32 // groups)


def merge(
    out: Tensor,
    lse: Tensor,
    parts: Tensor,
    lses: Tensor,
    routes: Tensor | None = None,
    lanes: int = 32,
) -> None:
    count, tokens, heads, size = parts.shape
    parts = parts if parts.stride(-1) == 1 else parts.contiguous()
    vec = min(alignment(t) // t.itemsize for t in (parts, out))
    # Even a block with nothing to merge takes time to start.
    share = max(1, min(ceil_div(size, lanes * vec), _MERGING_WARPS // max(tokens * heads, 1)))
    kernel("attention/merge.cu", "merge", Part=parts.dtype, Result=out.dtype, VEC=vec)(
        warps(tokens * heads * share, early=True),
        *(parts, lses, routes, out, lse, count, tokens, heads, size, lanes, share),
    )


def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    (tokens, heads, D), (pages, page_size, _, Dv) = k.shape, v_cache.shape
    Dv = 0 if is_latent(k_cache, v_cache) else Dv
    kernel("attention/append.cu", "append", Value=k.dtype, Cache=k_cache.dtype, Slot=slots.dtype)(
        Launch(ceil_div(tokens * heads * (D + Dv) // 8, 256), 256, early=True),
        *(k_cache, v_cache, aligned_rows(k), aligned_rows(v), slots),
        *_expanded(tokens, heads, k_scale, v_scale),
        *(tokens, heads, D, Dv, page_size, pages * page_size),
    )
