"""The attention ops in plain PyTorch: what CPU tensors run."""

import torch
from torch import Tensor

from ..runtime.checks import E4M3
from .inputs import Call, is_latent

_SCORES = 2**24  # held at once


def _weigh(scores: Tensor, dim: int) -> Tensor:
    """A softmax that gives zeros where nothing is seen."""
    return scores.softmax(dim).where(scores != -torch.inf, 0)


def attention(out: Tensor, lse: Tensor, x: Call) -> None:
    (_, page_size, Hkv, _), work = x.k_cache.shape, torch.promote_types(x.q.dtype, torch.float32)
    table, starts = x.flat_table()
    offsets, device = x.query_offsets().tolist(), x.q.device
    sinks = lse.new_full(x.q.shape[1:2], -torch.inf) if x.sinks is None else x.sinks
    out.zero_()
    lse.copy_(sinks.expand_as(lse))
    spans = zip(x.first_keys().tolist(), x.seq_lens.tolist(), starts.tolist(), strict=False)
    for b, (first, length, start) in enumerate(spans):
        begin, end = offsets[b : b + 2]
        if begin == end or length == 0:
            continue
        keys = torch.arange(first, length, device=device)
        where = table[start + keys // page_size].long(), keys % page_size
        k, v = (cache[where].to(work) for cache in (x.k_cache, x.v_cache))
        for rows, scale in ((k, x.k_scale), (v, x.v_scale)):
            if scale is not None:
                rows *= scale.expand(len(x.seq_lens), Hkv)[b, :, None]

        step = max(1, _SCORES // (len(keys) * x.q.shape[1]))
        for tokens in torch.arange(begin, end, device=device).split(step):
            q = x.q[tokens].to(work).unflatten(1, (Hkv, -1))
            scores = torch.einsum("thgd,khd->thgk", q, k) * x.score_scale()
            if x.softcap:
                scores = x.softcap * (scores / x.softcap).tanh()
            if x.causal:
                back = (tokens + length - end)[:, None, None, None] - keys
                hidden = (back < 0) | ((back > x.window_left) & (x.window_left >= 0))
                scores = scores.masked_fill(hidden, -torch.inf)
            sink = sinks.to(work).view(Hkv, -1, 1).expand(len(tokens), -1, -1, -1)
            scores = torch.cat([scores, sink], -1)
            result = torch.einsum("thgk,khd->thgd", _weigh(scores, -1)[..., :-1], v)
            out[tokens] = result.flatten(1, 2).to(out.dtype)
            lse[tokens] = scores.logsumexp(-1).flatten(1).to(lse.dtype)


def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    live, page_size = slots >= 0, k_cache.shape[1]
    where = slots[live].long() // page_size, slots[live].long() % page_size
    stores = [(k_cache, k, k_scale), (v_cache, v, v_scale)]
    for cache, rows, scale in stores[: 1 if is_latent(k_cache, v_cache) else 2]:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        rows = rows if scale is None else rows / scale[..., None]
        rows = rows.clamp(-448, 448) if cache.dtype == E4M3 else rows
        cache[where] = rows[live].to(cache.dtype)


def merge(out: Tensor, lse: Tensor, outs: Tensor, lses: Tensor) -> None:
    lses = lses.to(torch.promote_types(outs.dtype, torch.float32))
    weights = _weigh(lses, 0)[..., None]
    out.copy_((weights * outs).where(weights != 0, 0).sum(0))
    lse.copy_(lses.logsumexp(0))
