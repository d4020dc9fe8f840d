"""The cases for `topk_attention`: DeepSeek-V3.2's 128 heads and 2,048 keys, on a latent cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...attention.ops import paged_attention, topk_attention
from ...runtime.backend import reference_ops
from .attention import in_a_long_graph
from .case import Case, Workload, cold_sets, normal, relative_error
from .timing import Call

PEER = None
BASELINES = ("paged_attention",)
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")

_HEADS, _D, _DV, _PAGE_SIZE = 128, 576, 512, 64
_CACHED_KEYS, _CHOSEN, _SHARE_OF_NEGATIVES = 2**17, 2048, 0.1
_CHECKED_QUERIES = 32
_MAX_DECODED_QUERIES = 128


def _inputs(tokens: int) -> tuple[Tensor, ...]:
    """With the table and the lengths that list the same live keys."""
    slots = torch.randint(_CACHED_KEYS, (tokens, _CHOSEN), dtype=torch.int32, device="cuda")
    is_live = torch.rand(slots.shape, device="cuda") >= _SHARE_OF_NEGATIVES
    table = slots.gather(1, is_live.argsort(descending=True, stable=True))
    cache = normal(_CACHED_KEYS // _PAGE_SIZE, _PAGE_SIZE, 1, _D)
    return normal(tokens, _HEADS, _D), cache, slots.where(is_live, -1), table, is_live.sum(1).int()


def _ours(q: Tensor, cache: Tensor, slots: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return topk_attention(q, cache, cache[..., :_DV], slots)


def _paged(q: Tensor, cache: Tensor, slots: Tensor, table: Tensor, lengths: Tensor) -> object:
    pages = cache.view(-1, 1, 1, _D)
    return paged_attention(q, pages, pages[..., :_DV], table, lengths)


def _workload(tokens: int) -> Workload:
    sets = cold_sets(partial(_inputs, tokens))
    q, cache, slots, _, lengths = sets[0]

    def errors() -> dict[str, float]:
        got = [x[:_CHECKED_QUERIES] for x in _ours(*sets[0])]
        with reference_ops():
            wide = q[:_CHECKED_QUERIES].double(), cache.double()
            expected = _ours(*wide, slots[:_CHECKED_QUERIES])
        return dict(zip(("out", "lse"), map(relative_error, got, expected), strict=True))

    def calls_of(attend: Callable[..., object]) -> list[Call]:
        calls: list[Call] = [partial(attend, *inputs) for inputs in sets]
        return in_a_long_graph(calls) if tokens <= _MAX_DECODED_QUERIES else calls

    operations = torch.bfloat16, 2 * int(lengths.sum()) * _HEADS * (_D + _DV)
    baselines = {"paged_attention": calls_of(_paged)}
    return Workload(calls_of(_ours), errors, 4e-3, q.nbytes, baselines, operations=operations)


CASES = {f"T{tokens}": Case(partial(_workload, tokens)) for tokens in (4096, 64)}
