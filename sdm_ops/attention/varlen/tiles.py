"""Plans the list of the documents' tiles. The documents' lengths are known only on the device."""

from typing import NamedTuple

import torch

from ...common.requests import Requests
from ...common.sequences import RequestArguments
from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec
from ..inputs import MAX_COUNT
from ..schedule import WORK_WORDS
from .inputs import SelfAttention


class Tiling(NamedTuple):
    """As in csrc/attention/varlen/list_tiles.cu."""

    tokens: int
    owns_keys: int
    causal: int
    window: int


class TileList(NamedTuple):
    queue: TensorSpec  # WorkQueue
    page: TensorSpec  # [1, 1]: the page table of a cache that is one page
    works: TensorSpec  # [the most there can be] TileWork

    @classmethod
    def empty(cls, plan: PlanBuilder, x: SelfAttention[TensorSpec], tokens: int) -> "TileList":
        """For tiles of so many tokens."""
        B, T = x.q.shape[:2]
        most = B * ceil_div(T, tokens)
        if x.cu_seqlens is not None:  # each document, and the padding, may end with a partial one
            most = min(T // tokens + x.cu_seqlens.shape[0], T)
        table = plan.empty((1 + most, WORK_WORDS), torch.int32)
        return cls(table[0], table[:1, -1:], table[1:])


def list_tiles(
    plan: PlanBuilder, x: SelfAttention[TensorSpec], tokens: int, workers: int = 0,
    owns_keys: bool = False,
) -> TileList:  # fmt: skip
    """`workers` is how many blocks take their first item by their own number."""
    tiles, batch = (
        TileList.empty(plan, x, tokens),
        RequestArguments.of(x.q, Requests(x.cu_seqlens), 0),
    )
    window = MAX_COUNT if x.window_left < 0 else min(x.window_left, MAX_COUNT)
    kernel = cuda_kernel(
        "attention/varlen/list_tiles.cu", "list_tiles", threads=1024, pdl=True, **batch.types()
    )
    tiling = Tiling(tokens, owns_keys, x.causal, window)
    plan.launch(kernel(1, **tiles._asdict(), batch=batch, tiling=tiling, workers=workers))
    return tiles


def in_one_row(plan: PlanBuilder, x: TensorSpec) -> TensorSpec:
    """`[B * T, heads, size]`, with aligned rows."""
    B, T, heads, size = x.shape
    return plan.reshape(plan.aligned_rows(x), B * T, heads, size)


def most_seen(x: SelfAttention[TensorSpec]) -> int:
    """A bound on the tokens that one tile meets. No tile has over 256 of its own."""
    T = x.q.shape[1]
    return T if x.window_left < 0 else min(T, x.window_left + 256)
