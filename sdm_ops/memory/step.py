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


def _decode(pool: Tensor, x: Tokens, requests: Requests, y: Tensor) -> None:
    (P, H, S, D), (B, T), (offsets, commit, pad_row, rows) = pool.shape, x.v.shape[:2], requests
    assert rows is not None
    lanes = 8 if T == 1 else 16
    vec = vector_width(pool, lanes)
    places = None if offsets is None else locate(x, requests, P)
    deltas = None if commit is None else torch.empty_like(y, dtype=torch.float32)
    kernel(
        "memory/decode.cu",
        "decode",
        **entry_macros(x),
        **input_macros(x),
        Bank=pool.dtype,
        VEC=vec,
        LANES=lanes,
        Row=rows.dtype,
        Count=(rows if commit is None else commit).dtype,
        LOCATED=places is not None,
        ONE_TOKEN=T == 1,
        DRAFTS=commit is not None,
    )(
        Launch((B if places is None else T) * H * -(-D // (lanes * vec)), 256, early=True),
        *(pool, rows, places, *x.with_g_per_write(), y),
        *(T, H, S, D, x.k.shape[-1], x.q.shape[-1], P, pad_row, commit, deltas),
    )


def _prefill(pool: Tensor, x: Tokens, places: Tensor, y: Tensor) -> None:
    (B, T, H, W), S = x.k.shape, pool.shape[2]
    C = chunk_size(T, S, W, pool.shape[3])
    height = max(1, _WINDOW // (H * C))
    length = max(1, _WINDOW // (B * H * C)) * C
    # A few tokens past the last whole chunk are cheaper as a window with small chunks.
    cuts = {*range(0, T, length), T, T - T % C if C >= 1024 and T % C <= C // 4 else T}
    for top, part in itertools.product(range(0, B, height), itertools.pairwise(sorted(cuts))):
        window = slice(top, top + height), slice(*part)
        tokens = Tokens(*(t[window[0]] for t in x))
        plan = Plan(tokens, places[window[0]], S, range(*part), in_place=True)
        sweep(plan, pool, x.v[window], y[window], in_place=True)
        del plan


def _are_short(T: int, requests: Requests) -> bool:
    """A guess for a ragged batch, whose lengths are on the device. Either path is right."""
    if requests.cu_seqlens is None:
        return T <= _FEW_TOKENS
    count = len(requests.cu_seqlens) - 1
    longest = T - (count - 1)  # unless some are empty
    likely_drafts = requests.commit is not None and min(_FEW_TOKENS // 2 * count, 1024) >= T
    return longest <= _FEW_TOKENS or likely_drafts


def step(pool: Tensor, x: Tokens, requests: Requests, y: Tensor) -> None:
    """Fills `y` and updates `pool`."""
    P, _, S, _ = pool.shape
    if _are_short(x.v.shape[1], requests):
        _decode(pool, x, requests, y)
        return
    if requests.commit is not None:
        # Read all the tokens without writing, then write the committed ones.
        sweep(Plan(x, locate(x, requests, P), S), pool, x.v, y, in_place=False)
        y = torch.empty_like(y)
    _prefill(pool, x, locate(x, requests, P, trim=True), y)


def reset(pool: Tensor, rows: Tensor, bank: Tensor) -> None:
    P, H, S, D = pool.shape
    total = len(rows) * H * S
    kernel("memory/reset.cu", "reset", Bank=pool.dtype, Value=bank.dtype, Row=rows.dtype)(
        warps(min(total, 2**24)), pool, rows, bank, total, P, H, S, D
    )
