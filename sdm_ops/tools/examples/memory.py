"""The memory's examples."""

import torch

from ...memory.inputs import Writes
from ...memory.pools.compact import CompactPool
from ...memory.pools.journal import Record, append
from ...memory.pools.layout import Layout
from .example import BF16, F16, F32, Arguments, Draw, example

# The most entries in float32, and rows that are not aligned.
_OTHER_BANKS = [
    dict(H=1, S=256**2, D=128, W=256, R=256, dtype=F32),
    dict(H=1, S=32**2, D=35, W=8, R=8, dtype=F16),
]
_TWO_CHUNKS = 2100
_NARROW_HEADS = dict(T=_TWO_CHUNKS, H=16, D=120, S=57600)
_SCANS = [dict(T=_TWO_CHUNKS), dict(T=_TWO_CHUNKS, packed=True)]
_MOST_NARROW = [_NARROW_HEADS | dict(B=4, W=256, R=256, dtype=F16)]
_STEPS = [dict(B=1, T=_TWO_CHUNKS), {}, dict(T=4, commit=True)]


def _tokens(
    draw: Draw, lead: tuple[int, int, int], S: int, D: int, W: int, R: int, dtype: torch.dtype
) -> Arguments:
    return {
        "k_idx": draw.distinct(S, *lead, W),
        "k": draw.uniform(dtype, *lead, W, high=2 / W),
        "v": draw.normal(dtype, *lead, D),
        "beta": draw.uniform(F32, *lead),
        "g": draw.uniform(F32, *lead, low=-0.1, high=0.0),
        "q_idx": draw.distinct(S, *lead, R),
        "q": draw.uniform(dtype, *lead, R, high=2 / R),
    }


@example(
    differentiable=["scores"],
    other_sizes=[dict(k=256, dtype=F32), dict(columns=32, k=8, dtype=F16)],
)
def product_key_topk(
    draw: Draw, rows: int = 65536, factors: int = 2, columns: int = 256, k: int = 64,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    scores = draw.normal(dtype, rows, factors * columns)
    return {"scores": scores, "factors": [columns] * factors, "k": k}


@example(
    *_SCANS,
    _NARROW_HEADS | dict(B=4),
    other_sizes=[bank | scan for bank in _OTHER_BANKS for scan in _SCANS] + _MOST_NARROW,
    differentiable=["bank", "k", "v", "beta", "g", "q"],
)
def memory_scan(
    draw: Draw, B: int = 1, T: int = 4096, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64,
    R: int = 64, packed: bool = False, dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    arguments = {"bank": draw.normal(dtype, H, S, D), **_tokens(draw, (B, T, H), S, D, W, R, dtype)}
    return arguments | ({"cu_seqlens": draw.steps(2, 0, T)} if packed else {})


@example(
    *_STEPS,
    _NARROW_HEADS | dict(B=4),
    other_sizes=[bank | step for bank in _OTHER_BANKS for step in _STEPS],
)
def memory_step(
    draw: Draw, B: int = 16, T: int = 1, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64,
    R: int = 64, ragged: bool = False, commit: bool = False, dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    pool_rows = 2 * B + 1
    arguments = {
        "pool": draw.normal(dtype, pool_rows, H, S, D),
        "rows": draw.distinct(pool_rows, B),
    }
    arguments |= _tokens(draw, (1, B * T, H) if ragged else (B, T, H), S, D, W, R, dtype)
    if ragged:
        arguments["cu_seqlens"] = draw.steps(B + 1, 0, T)
    if commit:
        arguments["commit"] = draw.steps(B, T // 2)
    return arguments


@example(dict(T=_TWO_CHUNKS), dict(T=4, commit=True))
def memory_write(
    draw: Draw, B: int = 1, T: int = 4096, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64,
    ragged: bool = False, commit: bool = False, dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    arguments = memory_step(draw, B, T, H, S, D, W, 1, ragged, commit, dtype)
    return {name: x for name, x in arguments.items() if name not in ("q_idx", "q")}


@example()
def _memory_copy(
    draw: Draw, B: int = 1, H: int = 2, S: int = 64, D: int = 64, dtype: torch.dtype = BF16
) -> Arguments:
    pool = draw.normal(dtype, 2 * B + 1, H, S, D)
    return {"pool": pool, **{name: draw.distinct(len(pool), B) for name in ("sources", "targets")}}


_JOURNAL_PAGE = 4


@example()
def _memory_append(
    draw: Draw, tokens: int = 8, H: int = 2, S: int = 64, D: int = 64, W: int = 8,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    *writes, _, _ = _tokens(draw, (1, tokens, H), S, D, W, 1, dtype).items()
    shape = tokens + 1, _JOURNAL_PAGE, Record.of(H, D, W, False, dtype).bytes
    journal = torch.zeros(shape, dtype=torch.uint8, device=draw.device)
    return {
        "journal": journal,
        "slots": draw.distinct(tokens * _JOURNAL_PAGE, tokens),
        **dict(writes),
    }


@example(dict(pages=1))
def _memory_restore(
    draw: Draw, B: int = 1, pages: int = 8, H: int = 2, S: int = 64, D: int = 64, W: int = 8,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    tokens = B * pages * _JOURNAL_PAGE
    journal, _, *writes = _memory_append(draw, tokens, H, S, D, W, dtype).values()
    if not journal.is_meta:
        append(journal, draw.steps(tokens, 0, 1), Writes._make(writes))
    return _memory_reset(draw, B, H, S, D, dtype) | {
        "journal": journal,
        "page_table": draw.distinct(B * pages, B * pages).view(B, pages).clone(),
        "seq_lens": draw.steps(B, pages * _JOURNAL_PAGE),
        "num_writes": W,
        "decay_per_write": False,
        "max_tokens": None,
    }


@example()
def _memory_reset(
    draw: Draw, B: int = 1, H: int = 2, S: int = 64, D: int = 64, dtype: torch.dtype = BF16
) -> Arguments:
    pool, bank = draw.normal(dtype, 2 * B + 1, H, S, D), draw.normal(dtype, H, S, D)
    return {"pool": pool, "rows": draw.distinct(len(pool), B), "bank": bank}


def _on_a_compact_pool(draw: Draw, arguments: Arguments, dtype: torch.dtype) -> Arguments:
    """In place of the dense `pool`: one with room for all, whose rows have each written a third."""
    P, H, S, _ = shape = arguments.pop("pool").shape
    heap, *tables = CompactPool.empty(shape, P * H * S, dtype, draw.device).tensors
    pool = Layout(draw.normal(dtype, *heap.shape), *tables)
    if not heap.is_meta:
        written = pool.places[..., ::3]
        written.copy_(pool.free_places[-written.numel() :].view_as(written))
        pool.free_count.sub_(written.numel())
        pool.used.fill_(written[0].numel())
    return pool._asdict() | arguments


@example(*_STEPS, dict(B=1, T=64, H=16, D=120, S=57600))
def _compact_step(
    draw: Draw, B: int = 16, T: int = 1, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64,
    R: int = 64, ragged: bool = False, commit: bool = False, dtype: torch.dtype = BF16,
    pool_dtype: torch.dtype = F32,
) -> Arguments:  # fmt: skip
    arguments: Arguments = dict.fromkeys(("cu_seqlens", "commit", "max_seqlen"))
    arguments |= memory_step(draw, B, T, H, S, D, W, R, ragged, commit, dtype)
    return _on_a_compact_pool(draw, arguments | {"bank": draw.normal(dtype, H, S, D)}, pool_dtype)


@example()
def _compact_copy(
    draw: Draw, B: int = 1, H: int = 2, S: int = 64, D: int = 64, dtype: torch.dtype = BF16
) -> Arguments:
    return _on_a_compact_pool(draw, _memory_copy(draw, B, H, S, D, dtype), dtype)


@example()
def _memory_project(draw: Draw, tokens: int = 64, dim: int = 2048, width: int = 1024) -> Arguments:
    return {
        "x": draw.normal(BF16, tokens, dim),
        "weights": [draw.normal(BF16, width, dim) for _ in range(2)],
        "biases": [draw.normal(BF16, width) for _ in range(2)],
    }
