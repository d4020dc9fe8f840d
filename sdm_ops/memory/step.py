"""Serving: a few tokens go through the recurrence itself, and more through the chunked form."""

import itertools

import torch
from torch import Tensor

from ..runtime.cuda import Launch, kernel, warps
from .forward import sweep
from .inputs import Requests, Tokens
from .plan import Plan, locate
from .tiles import chunk_size, entry_macros, input_macros, vector_width

_FEW_TOKENS = 16
_WINDOW = 65536  # tokens times streams planned at once, which bounds prefill's working memory


def _decode(pool: Tensor, x: Tokens, requests: Requests, places: Tensor | None, y: Tensor) -> None:
    (P, H, S, D), (B, T) = pool.shape, x.v.shape[:2]
    lanes = 8
    vec = vector_width(pool, lanes)
    macros = {**entry_macros(x), **input_macros(x), "Bank": pool.dtype, "VEC": vec, "LANES": lanes}
    located, rows = places is not None, requests.rows
    assert rows is not None
    kernel(
        "memory/decode.cu", "decode", **macros, Row=rows.dtype, LOCATED=located, ONE_TOKEN=T == 1
    )(
        Launch((B * T if located else B) * H * -(-D // (lanes * vec)), 256),
        *(pool, rows, places, *x.with_g_per_write(), y),
        *(T, H, S, D, x.k.shape[-1], x.q.shape[-1], P, requests.pad_row),
    )


def _prefill(pool: Tensor, x: Tokens, places: Tensor, y: Tensor) -> None:
    (B, T, H, W), S = x.k.shape, pool.shape[2]
    C = chunk_size(T, S, W)
    height = max(1, _WINDOW // (H * C))
    length = max(1, _WINDOW // (B * H * C)) * C
    for top, first in itertools.product(range(0, B, height), range(0, T, length)):
        batch, part = slice(top, top + height), slice(first, first + length)
        tokens = Tokens(*(t[batch] for t in x))
        plan = Plan(tokens, places[batch], S, range(T)[part], in_place=True)
        sweep(plan, pool, x.v[batch, part], y[batch, part], in_place=True)
        del plan


def step(pool: Tensor, x: Tokens, requests: Requests, y: Tensor) -> None:
    """Fills `y` and updates `pool`."""
    (P, _, S, _), T = pool.shape, x.v.shape[1]
    offsets, drafts = requests.cu_seqlens, requests.commit is not None
    if drafts:
        # Read all the tokens without writing, then write the committed ones.
        sweep(Plan(x, locate(x, requests, P), S), pool, x.v, y, in_place=False)
        y = torch.empty_like(y)
    # The longest request, unless some are empty. Either path is right for any length.
    longest = T if offsets is None else T - (len(offsets) - 2)
    if longest > _FEW_TOKENS:
        _prefill(pool, x, locate(x, requests, P, trim=True), y)
    else:
        plain = offsets is None and not drafts
        _decode(pool, x, requests, None if plain else locate(x, requests, P, trim=True), y)


def reset(pool: Tensor, rows: Tensor, bank: Tensor) -> None:
    P, H, S, D = pool.shape
    total = len(rows) * H * S
    kernel("memory/reset.cu", "reset", Bank=pool.dtype, Value=bank.dtype, Row=rows.dtype)(
        warps(min(total, 2**24)), pool, rows, bank, total, P, H, S, D
    )
