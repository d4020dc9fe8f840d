"""How the Hopper kernel divides a product: a pure function of the shapes and the card."""

import functools
from typing import NamedTuple

from ..runtime.cuda import Card
from ..runtime.sizes import ceil_div
from .inputs import Mode

EARLY_BYTES = 4 * 2**20  # of the weights, fetched into L2 while the previous kernel ends


class Shape(NamedTuple):
    """Of a tile. csrc/gemm/schedule.cuh explains `pair` and `split`."""

    tokens: int
    weights: int
    pair: int = 1
    split: int = 1

    @property
    def swap(self) -> bool:
        return self.tokens < 64


# Of the first three heights one shape each is used for a given N and K, and there are eight of the
# last. So any M takes one of eleven kernels.
_HEIGHTS = (16, 32, 64, 128)
SHAPES = [
    *(Shape(tokens, 64, split=split) for tokens in _HEIGHTS for split in (1, 2, 3, 6)),
    *(Shape(tokens, 128) for tokens in _HEIGHTS),
    *(Shape(128, weights) for weights in (192, 256)),
    Shape(128, 256, pair=2),
]


class Tiles(NamedTuple):
    """The macros of gemm.cu."""

    TOKENS: int
    WEIGHTS: int
    PAIR: int
    SPLIT: int
    SWAP: bool
    GROUPS: int
    WIDTH: int
    WAVES: int
    STAGES: int
    SHARED_BYTES: int


def fit(card: Card, mode: Mode, itemsize: int, shape: Shape) -> Tiles | None:
    """Gives a tile the stages that fit, if it suits the product at all."""
    tokens, weights, _, split = shape
    rows, columns = (weights, tokens) if shape.swap else (tokens, weights)
    # As in struct Shared.
    if shape.swap or split > 1:
        staged = tokens * (weights + (4 if shape.swap else 8)) * 4 + 32
    else:
        staged = rows * (columns + 8) * itemsize + 128
    scales = rows + (columns if shape.swap or mode == Mode.OUTER else 4)
    stage = (rows + columns) * 128 + scales * 4 + 48
    stages = min(12, (card.shared_bytes - staged) // stage)
    if stages < 3 or (mode == Mode.OUTER and columns > 192):
        return None
    if mode == Mode.ROW_GROUPS and (tokens != 128 or split > 1):
        return None
    waves, shared = 1 if columns <= 192 else 2, ceil_div(staged + stages * stage, 1024) * 1024
    return Tiles(*shape, shape.swap, rows // 64, columns // waves, waves, stages, shared)


def _estimate(
    card: Card, mode: Mode, shape: Shape, groups: int, rows: int, N: int, steps: int
) -> float:
    """Microseconds on an H100, from a fit to the timings of many shapes of tile."""
    tokens, weights, pair, split = shape
    down, size = groups * ceil_div(rows, tokens * pair), tokens * weights / 128**2
    # A cluster lies within one group of SMs, so large ones leave some over.
    clusters = (card.sms - (12 if split > 2 else 0)) // (pair * split)
    rounds = ceil_div(down * ceil_div(N, weights), max(clusters, 1))
    multiplying = max(0.12 + 0.3 * size, 0.57 * size * (mode == Mode.OUTER))
    each_line = 1.4e-3 if pair == 2 else 1.8e-3 if down > 1 else 1.6e-3
    loading = (tokens + weights) * each_line
    step = max(multiplying, loading) + 0.03 * loading
    storing = 0.2 + 0.1 * split + size * (2 if split > 1 else 0.15)
    busy = rounds * (ceil_div(steps, split) * step + storing)
    reading = groups * N * steps * 128 / 3e6 + storing
    last_store = 1.5 * size
    return max(busy, reading) + 0.2 * min(busy, reading) + last_store


@functools.lru_cache(4096)
def choose(
    card: Card, mode: Mode, groups: int, rows: int, N: int, steps: int, itemsize: int
) -> Tiles:
    """For `groups` of about `rows` tokens each."""
    # Groups that share M differ in size, and each tile reads all its group's weights.
    most = 128 if mode == Mode.ROW_GROUPS else min(128, rows * (2 if mode == Mode.OFFSETS else 1))
    height = next(tokens for tokens in _HEIGHTS if tokens >= most)
    suited = {
        s: tiles for s in SHAPES if s.tokens == height and (tiles := fit(card, mode, itemsize, s))
    }
    return suited[
        min(suited, key=lambda shape: _estimate(card, mode, shape, groups, rows, N, steps))
    ]
