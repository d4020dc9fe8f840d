"""`varlen_attention` in plain PyTorch: what CPU tensors run, a strip of queries at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ...common.attention import Saved
from .inputs import Gradients, SelfAttention

_STRIP = 128  # queries


def _strips(x: SelfAttention[Tensor]) -> Iterator[tuple[slice, slice]]:
    """Some queries of one document, and the keys that any of them sees."""
    offsets = [0, x.q.shape[1]] if x.cu_seqlens is None else x.cu_seqlens.tolist()
    for begin, end in itertools.pairwise(offsets):
        for first in range(begin, end, _STRIP):
            queries = slice(first, min(first + _STRIP, end))
            first_key = max(begin, first - x.window_left) if x.window_left >= 0 else begin
            yield queries, slice(first_key, queries.stop if x.causal else end)


def _by_head(x: Tensor, tokens: slice, Hkv: int) -> Tensor:
    """From `[B, T, heads, size]` to `[B, Hkv, tokens * group, size]`, in at least float32."""
    grouped = x[:, tokens].unflatten(2, (Hkv, -1)).transpose(1, 2)
    return grouped.flatten(2, 3).to(torch.promote_types(x.dtype, torch.float32))


def _by_token(x: Tensor, tokens: slice) -> Tensor:
    """The reverse."""
    return x.unflatten(2, (tokens.stop - tokens.start, -1)).transpose(1, 2).flatten(2, 3)


def _scores(x: SelfAttention[Tensor], q: Tensor, k: Tensor, queries: slice, keys: slice) -> Tensor:
    scores = (q @ k.mT).mul_(x.score_scale())
    if x.softcap:
        scores = x.softcap * (scores / x.softcap).tanh()
    if x.causal:
        at_query, at_key = (torch.arange(s.start, s.stop, device=q.device) for s in (queries, keys))
        distances = at_query.repeat_interleave(x.q.shape[2] // k.shape[1])[:, None] - at_key
        hidden = (distances < 0) | ((distances > x.window_left) & (x.window_left >= 0))
        scores.masked_fill_(hidden, -torch.inf)
    return scores


def forward(out: Tensor, lse: Tensor, x: SelfAttention[Tensor]) -> None:
    out.zero_()
    lse.fill_(-torch.inf)
    Hkv = x.k.shape[2]
    for queries, keys in _strips(x):
        q, k, v = _by_head(x.q, queries, Hkv), _by_head(x.k, keys, Hkv), _by_head(x.v, keys, Hkv)
        scores = _scores(x, q, k, queries, keys)
        if x.sinks is not None:
            sinks = _by_head(x.sinks.expand_as(lse)[..., None], queries, Hkv)
            scores = torch.cat([scores, sinks.to(scores.dtype)], -1)
        weights = scores.softmax(-1)
        out[:, queries] = _by_token(weights[..., : v.shape[2]] @ v, queries)
        log_sums = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
        lse[:, queries] = _by_token(log_sums, queries)[..., 0]


def sink_gradients(out: Tensor, sinks: Tensor, lse: Tensor, delta: Tensor) -> None:
    """A sink is a key with no value. Padding has an lse of minus infinity, and any delta."""
    terms = (sinks.to(lse.dtype) - lse).exp() * -delta
    out.copy_(terms.where(lse != -torch.inf, 0).flatten(0, -2).sum(0))


def backward(out: Gradients[Tensor], x: SelfAttention[Tensor], saved: Saved[Tensor]) -> None:
    wide, Hkv = saved.lse.dtype, x.k.shape[2]
    delta = (saved.out.to(wide) * saved.d_out.to(wide)).sum(-1)
    if saved.d_lse is not None:
        delta -= saved.d_lse
    out.q.zero_()
    dk, dv = (torch.zeros_like(like, dtype=wide) for like in (out.k, out.v))
    for queries, keys in _strips(x):
        of_queries = x.q, saved.d_out, saved.lse[..., None], delta[..., None]
        q, d_out, lse, deltas = (_by_head(tensor, queries, Hkv) for tensor in of_queries)
        k, v = _by_head(x.k, keys, Hkv), _by_head(x.v, keys, Hkv)
        scores = _scores(x, q, k, queries, keys)
        weights = (scores - lse).exp_()
        d_scores = (d_out @ v.mT).sub_(deltas).mul_(weights).mul_(x.score_scale())
        if x.softcap:
            d_scores *= 1 - (scores / x.softcap).clamp(min=-1).square()
        out.q[:, queries] = _by_token(d_scores @ k, queries)
        dk[:, keys] += _by_token(d_scores.mT @ q, keys)
        dv[:, keys] += _by_token(weights.mT @ d_out, keys)
    out.k.copy_(dk)
    out.v.copy_(dv)
    if out.sinks is not None and x.sinks is not None:
        sink_gradients(out.sinks, x.sinks, saved.lse, delta)
