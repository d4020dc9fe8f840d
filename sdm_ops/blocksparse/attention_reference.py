"""Block-sparse attention in plain PyTorch: what CPU tensors run. It goes by rows of blocks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.attention import Saved
from .index import tables
from .inputs import Attention


class _Row(NamedTuple):
    """One row of blocks that sees some keys, for all the query heads that share it."""

    heads: slice
    kv_heads: Tensor  # of each of those
    queries: slice
    keys: Tensor
    q: Tensor  # [Z, heads, queries, D], widened, as are the next two
    k: Tensor  # [Z, heads, keys, D]
    v: Tensor
    scores: Tensor


def _rows(x: Attention[Tensor]) -> Iterator[_Row]:
    sizes, found, device = x.layout.sizes, tables(*x.layout), x.q.device
    (_, Hq, M, _), (_, Hkv, N, _) = x.q.shape, x.k.shape
    wide, within = (
        torch.promote_types(x.q.dtype, torch.float32),
        torch.arange(sizes.block, device=device),
    )
    starts = found["row_starts"].flatten().tolist()
    for number, (begin, end) in enumerate(itertools.pairwise(starts)):
        head, row = divmod(number, sizes.rows)
        heads = slice(None) if sizes.H == 1 else slice(head, head + 1)
        queries = slice(row * sizes.block, min((row + 1) * sizes.block, M))
        keys = (found["places"][begin:end, 2:].long() * sizes.block + within).flatten()
        keys = keys[keys < (min(N, queries.stop) if x.causal else N)]
        if not len(keys):
            continue
        kv_heads = torch.arange(Hq, device=device)[heads, None] // (Hq // Hkv)
        q, k, v = (
            x.q[:, heads, queries].to(wide),
            *(t[:, kv_heads, keys].to(wide) for t in (x.k, x.v)),
        )
        scores = q @ k.mT * x.score_scale()
        if x.causal:
            scores.masked_fill_(keys > within[: q.shape[2], None] + queries.start, -torch.inf)
        yield _Row(heads, kv_heads, queries, keys, q, k, v, scores)


def attention(out: Tensor, lse: Tensor, x: Attention[Tensor]) -> None:
    out.zero_()
    lse.fill_(-torch.inf)
    for row in _rows(x):
        out[:, row.heads, row.queries] = row.scores.softmax(-1) @ row.v
        lse[:, row.heads, row.queries] = row.scores.logsumexp(-1)


def attention_backward(
    gradients: Sequence[Tensor], x: Attention[Tensor], saved: Saved[Tensor]
) -> None:
    dq, dk, dv = sums = [torch.zeros_like(t, dtype=saved.lse.dtype) for t in gradients]
    for row in _rows(x):
        own = slice(None), row.heads, row.queries
        p, d_out = row.scores.softmax(-1), saved.d_out[own].to(dq.dtype)
        dp = d_out @ row.v.mT
        delta = (p * dp).sum(-1) - (0 if saved.d_lse is None else saved.d_lse[own])
        ds = p * (dp - delta[..., None]) * x.score_scale()
        dq[own] = ds @ row.k
        places = (row.kv_heads * dk.shape[2] + row.keys).flatten()
        for total, term in ((dk, ds.mT @ row.q), (dv, p.mT @ d_out)):
            total.flatten(1, 2).index_add_(1, places, term.flatten(1, 2))
    for gradient, total in zip(gradients, sums, strict=True):
        gradient.copy_(total)
