"""How the Hopper kernel divides a product: a pure function of the shapes and the card."""

import functools
from typing import NamedTuple

from ..runtime.cuda import Card
from ..runtime.sizes import ceil_div, power_of_two
from .inputs import Mode

EARLY_BYTES = 4 * 2**20  # of the weights, fetched into L2 while the previous kernel ends


class Tiles(NamedTuple):
    """The macros of gemm.cu."""

    TOKENS: int
    WEIGHTS: int
    SWAP: bool
    PAIR: int
    SPLIT: int
    GROUPS: int
    WIDTH: int
    WAVES: int
    STAGES: int
    SHARED_BYTES: int
    THREADS: int
    BLOCKS: int


class Shape(NamedTuple):
    tokens: int
    weights: int
    swap: bool = False
    pair: int = 1
    split: int = 1
    blocks: int = 1  # for each SM
    waves: int = 0
    most: int = 12


SHAPES = [
    Shape(8, 64, True, split=4, blocks=2),
    Shape(32, 64, True, blocks=2),
    Shape(64, 128, True, split=2),
    Shape(128, 64, split=3),
    Shape(128, 128, split=2),
    Shape(128, 128),
    Shape(128, 176, pair=2),
    Shape(128, 256, pair=2),
]


def fit(card: Card, mode: Mode, itemsize: int, shape: Shape) -> Tiles | None:
    """Gives a tile all the stages that fit."""
    tokens, weights, swap, pair, split, blocks, waves, most = shape
    rows, columns = (weights, tokens) if swap else (tokens, weights)
    waves = waves or (1 if columns <= 192 else 2)
    width = columns // waves
    if swap or split > 1:
        staged = tokens * (weights + (4 if swap else 8)) * 4
    else:
        staged = rows * ((columns + 8) * itemsize + 1)
    # As in struct Shared.
    scales = rows + (columns if swap or mode == Mode.OUTER else columns // 16)
    stage = (rows + columns) * 128 + scales * 4 + 48
    stages = min(most, (card.shared_for_each(blocks) - staged - 32) // stage)
    shared = ceil_div(staged + 32 + stages * stage, 1024) * 1024
    threads = 384 if rows == 128 else 224
    if (
        stages < 3
        or (mode == Mode.OUTER and columns > 192)
        or (mode == Mode.ROW_GROUPS and (swap or split > 1 or tokens != 128))
    ):
        return None
    sizes = (tokens, weights, swap, pair, split, rows // 64, width, waves)
    return Tiles(*sizes, stages, shared, threads, blocks)


@functools.lru_cache(4096)
def choose(
    card: Card, mode: Mode, groups: int, rows: int, N: int, steps: int, itemsize: int
) -> Tiles:
    make = functools.partial(fit, card, mode, itemsize)
    if rows <= 64 and mode != Mode.ROW_GROUPS:
        split = max(1, min(4, card.sms // (groups * ceil_div(N, 64)), steps))
        return make(Shape(max(8, power_of_two(rows)), 64, swap=True, split=split, blocks=2))
    return make(Shape(128, 256, pair=2 if rows > 128 else 1)) or make(Shape(128, 128, pair=2))
