"""The attention ops in plain PyTorch: what CPU tensors run."""

import torch
from torch import Tensor

from ..runtime.dtypes import E4M3
from .inputs import (
    Append,
    Attention,
    Chosen,
    Rotary,
    first_keys,
    flat_table,
    is_latent,
    query_offsets,
)

_SCORES_AT_ONCE = 2**24


def _softmax(scores: Tensor, dim: int) -> Tensor:
    """Gives zeros where nothing is seen."""
    return scores.softmax(dim).where(scores != -torch.inf, 0)


def _attend(
    x: Attention[Tensor], q: Tensor, k: Tensor, v: Tensor, distances: Tensor, sinks: Tensor
) -> tuple[Tensor, Tensor]:
    """`distances [tokens, keys]` is how far each key lies before each query."""
    Hkv = k.shape[1]
    scores = torch.einsum("thgd,khd->thgk", q.unflatten(1, (Hkv, -1)), k) * x.score_scale()
    if x.softcap:
        scores = x.softcap * (scores / x.softcap).tanh()
    if x.causal:
        hidden = (distances < 0) | ((distances > x.window_left) & (x.window_left >= 0))
        scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    sink_scores = sinks.to(q.dtype).view(Hkv, -1, 1).expand(len(q), -1, -1, -1)
    scores = torch.cat([scores, sink_scores], -1)
    out = torch.einsum("thgk,khd->thgd", _softmax(scores, -1)[..., :-1], v)
    return out.flatten(1, 2), scores.logsumexp(-1).flatten(1)


def attention(out: Tensor, lse: Tensor, x: Attention[Tensor]) -> None:
    _, page_size, Hkv, _ = x.k_cache.shape
    wide, device = torch.promote_types(x.q.dtype, torch.float32), x.q.device
    sinks = lse.new_full(x.q.shape[1:2], -torch.inf) if x.sinks is None else x.sinks
    out.zero_()
    lse.copy_(sinks.expand_as(lse))

    table, table_starts = flat_table(x)
    offsets = query_offsets(x).tolist()
    requests = zip(first_keys(x).tolist(), x.seq_lens.tolist(), table_starts.tolist(), strict=False)
    for b, (first_key, length, table_start) in enumerate(requests):
        begin, end = offsets[b : b + 2]
        if begin == end or length == 0:
            continue
        keys = torch.arange(first_key, length, device=device)
        places = table[table_start + keys // page_size].long(), keys % page_size
        k, v = x.k_cache[places].to(wide), x.v_cache[places].to(wide)
        for rows, scale in ((k, x.k_scale), (v, x.v_scale)):
            if scale is not None:
                rows *= scale.expand(len(x.seq_lens), Hkv)[b, :, None]

        tokens_at_once = max(1, _SCORES_AT_ONCE // (len(keys) * x.q.shape[1]))
        for tokens in torch.arange(begin, end, device=device).split(tokens_at_once):
            distances = (tokens + length - end)[:, None] - keys
            results = _attend(x, x.q[tokens].to(wide), k, v, distances, sinks)
            out[tokens] = results[0].to(out.dtype)
            lse[tokens] = results[1].to(lse.dtype)


def topk(out: Tensor, lse: Tensor, x: Chosen[Tensor]) -> None:
    (tokens, Hq, D), (pages, page_size, Hkv, Dv) = x.q.shape, x.v_cache.shape
    wide = torch.promote_types(x.q.dtype, torch.float32)
    sinks = lse.new_full((Hq,), -torch.inf) if x.sinks is None else x.sinks
    all_slots = x.slots if pages else x.slots[:, :0]
    tokens_at_once = _SCORES_AT_ONCE // max(all_slots.shape[1] * Hkv * (D + Dv), 1) + 1
    for part in torch.arange(tokens, device=out.device).split(tokens_at_once):
        slots = all_slots[part].long()
        places, is_live = (slots.clamp(min=0) // page_size, slots % page_size), slots >= 0
        k, v = (
            cache[places].to(wide)
            * (1 if scale is None else scale.expand(tokens, Hkv)[part, None, :, None])
            for cache, scale in ((x.k_cache, x.k_scale), (x.v_cache, x.v_scale))
        )
        scores = torch.einsum("thgd,tkhd->thgk", x.q[part].to(wide).unflatten(1, (Hkv, -1)), k)
        scores *= D**-0.5 if x.scale is None else x.scale
        scores = scores.where(is_live[:, None, None], -torch.inf)
        sink_scores = sinks.to(wide).view(Hkv, -1, 1).expand(len(part), -1, -1, -1)
        scores, v = torch.cat([scores, sink_scores], -1), v.where(is_live[..., None, None], 0)
        found = torch.einsum("thgk,tkhd->thgd", _softmax(scores, -1)[..., :-1], v)
        out[part] = found.flatten(1, 2).to(out.dtype)
        lse[part] = scores.logsumexp(-1).flatten(1).to(lse.dtype)


def _store(cache: Tensor, rows: Tensor, scale: Tensor | None, slots: Tensor) -> None:
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if scale is not None:
        rows = rows / scale[..., None]
    if cache.dtype == E4M3:
        rows = rows.clamp(-448, 448)
    live, page_size = slots >= 0, cache.shape[1]
    slots = slots[live].long()
    cache[slots // page_size, slots % page_size] = rows[live].to(cache.dtype)


def append(k_cache: Tensor, v_cache: Tensor, x: Append[Tensor]) -> None:
    _store(k_cache, x.k, x.k_scale, x.slots)
    if not is_latent(k_cache, v_cache):
        _store(v_cache, x.v, x.v_scale, x.slots)


def append_joined(kv_cache: Tensor, x: Append[Tensor]) -> None:
    append(kv_cache[:, :, 0], kv_cache[:, :, 1], x)


def _rotated(x: Tensor, rotary: Rotary[Tensor]) -> Tensor:
    cos, sin, half = rotary.cos[:, None], rotary.sin[:, None], rotary.cos.shape[1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)


def append_rotary(
    k_cache: Tensor, v_cache: Tensor, x: Append[Tensor], rotary: Rotary[Tensor], rotated_q: Tensor
) -> None:
    rotated_q.copy_(_rotated(rotary.q, rotary))
    append(k_cache, v_cache, x._replace(k=_rotated(x.k, rotary)))


def merge(out: Tensor, lse: Tensor, outs: Tensor, lses: Tensor) -> None:
    lses = lses.to(torch.promote_types(outs.dtype, torch.float32))
    weights = _softmax(lses, 0)[..., None]
    out.copy_((weights * outs).where(weights != 0, 0).sum(0))
    lse.copy_(lses.logsumexp(0))
