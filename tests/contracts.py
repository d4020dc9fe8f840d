"""The rows of the contract suite: one for each op, and for each distinct way of calling it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .memory.oracle import FLOATS, make_tokens


class Contract(NamedTuple):
    op: str
    # (size, seed) -> arguments on the CPU. Shapes depend on the size alone, metadata on the seed.
    arguments: Callable[[int, int], dict[str, Any]]
    differentiable: tuple[str, ...] = ()
    mutated: tuple[str, ...] = ()
    # Besides a wrong dtype, rank or device, which is tried for every tensor:
    # (the name that the message gives, the arguments to replace).
    bad_arguments: tuple[tuple[str, Callable[[dict], dict]], ...] = ()
    # At size 8 and seed 0: (argument, entry, value, the part of the first output that turns NaN).
    bad_values: tuple[tuple[str, Any, int, Any], ...] = ()


def _normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _tokens(B, T, seed):
    return make_tokens(B, T, 2, 50, 16, 8, 6, seed=seed, skew=1)


def _offsets(n, seed):
    return torch.tensor([0, 2 + seed % 3, n + seed % 2, 5 * n - 1 - seed % 4], dtype=torch.int32)


def _topk(n, seed):
    return dict(scores=_normal(seed, n, 3, 28), factors=[12, 16], k=9)


def _scan(n, seed):
    return dict(bank=_normal(seed, 2, 50, 16), **_tokens(3, 5 * n, seed), return_bank=True)


def _packed(n, seed):
    tokens = _tokens(1, 5 * n, seed)
    return dict(bank=_normal(seed, 2, 50, 16), **tokens, cu_seqlens=_offsets(n, seed))


def _step(requests, B, T, seed):
    rows = torch.randperm(2 * requests + 1, generator=torch.Generator().manual_seed(seed))
    pool = _normal(seed, len(rows), 2, 50, 16)
    return dict(pool=pool, rows=rows[:requests].int() - seed % 2, **_tokens(B, T, seed))


def _drafts(n, seed):
    return _step(n, n, 4, seed) | dict(commit=(torch.arange(n, dtype=torch.int32) + seed) % 5)


def _reset(n, seed):
    step = _step(n, 1, 1, seed)
    return dict(pool=step["pool"], rows=step["rows"], bank=_normal(seed + 1, 2, 50, 16))


def _too_many_reads(a):
    return {name: a[name][..., :1].expand(-1, -1, -1, 257) for name in ("q_idx", "q")}


_BAD_TOKENS = (
    ("k", lambda a: dict(k=a["k"][..., 1:])),
    ("g", lambda a: dict(g=a["q"])),
    ("R", _too_many_reads),
)
_BAD_POOL = (
    ("pool", lambda a: dict(pool=a["pool"][:1].expand_as(a["pool"]))),
    ("pool", lambda a: dict(pool=a["pool"].mT.contiguous().mT)),
)
_BAD_STEP = (*_BAD_TOKENS, *_BAD_POOL, ("rows", lambda a: dict(rows=a["rows"][1:])))
_BAD_SLOTS = (
    ("k_idx", (0, 0, 1, 3), 50, (0, 0, 1)),
    ("k_idx", (0, 0, 0, 0), -1, (0, 0, 0)),
    ("q_idx", (0, 0, 1, 5), 2**31 - 1, (0, 0, 1)),
)
_BAD_OFFSETS = tuple(("cu_seqlens", (i,), value, ...) for i, value in ((0, 1), (2, 1), (3, 41)))

CONTRACTS = {
    "topk": Contract(
        "product_key_topk",
        _topk,
        differentiable=("scores",),
        bad_arguments=(
            ("scores", lambda a: dict(factors=[12, 15])),
            ("factors", lambda a: dict(factors=[28, 0])),
            ("k", lambda a: dict(k=0)),
            ("k", lambda a: dict(k=193)),
        ),
    ),
    "scan": Contract(
        "memory_scan",
        _scan,
        differentiable=("bank", *FLOATS),
        bad_arguments=(
            *_BAD_TOKENS,
            ("bank", lambda a: dict(bank=a["bank"].bfloat16())),
            ("bank", lambda a: dict(bank=a["bank"].expand(2, -1, -1, -1))),
            ("B", lambda a: dict(cu_seqlens=a["k_idx"].new_zeros(2), return_bank=False)),
        ),
        bad_values=_BAD_SLOTS,
    ),
    "packed scan": Contract(
        "memory_scan",
        _packed,
        differentiable=("bank", *FLOATS),
        bad_arguments=(("return_bank", lambda a: dict(return_bank=True)),),
        bad_values=_BAD_OFFSETS,
    ),
    "decode": Contract(
        "memory_step",
        lambda n, seed: _step(n, n, 1, seed),
        mutated=("pool",),
        bad_arguments=_BAD_STEP,
        bad_values=(*_BAD_SLOTS, ("rows", (1,), 17, 1)),
    ),
    "ragged prefill": Contract(
        "memory_step",
        lambda n, seed: _step(3, 1, 5 * n, seed) | dict(cu_seqlens=_offsets(n, seed)),
        mutated=("pool",),
        bad_arguments=_BAD_STEP,
        bad_values=(*_BAD_SLOTS, *_BAD_OFFSETS, ("rows", (1,), 7, (0, slice(2, 8)))),
    ),
    "drafts": Contract(
        "memory_step",
        _drafts,
        mutated=("pool",),
        bad_values=(("commit", (2,), 5, 2), ("commit", (2,), -1, 2)),
    ),
    "reset": Contract("_memory_reset", _reset, mutated=("pool",), bad_arguments=_BAD_POOL),
}
