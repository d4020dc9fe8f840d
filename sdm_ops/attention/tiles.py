"""How the attention kernel divides its work: a pure function of the shapes and the card."""

import functools
from typing import NamedTuple

from ..runtime.cuda import Card
from ..runtime.sizes import ceil_div, power_of_two

_PANEL = 64 * 128  # bytes
_IN_FLIGHT = 96 * 1024  # bytes for an SM. More only makes the requests wait on each other.


class Tiles(NamedTuple):
    """The macros of attend.cu."""

    ROWS: int
    GROUPS: int
    WGMMA: bool
    STAGES: int
    BLOCKS: int
    SHARED_BYTES: int
    K_BLOCKS: int
    V_BLOCKS: int
    LATENT: bool


@functools.cache
def choose(
    card: Card, wanted: int, D: int, Dv: int, itemsize: int, latent: bool, few: bool
) -> Tiles:
    """Takes as many of a KV head's `wanted` query rows in one pass over its keys as will fit.

    With `few` requests each is cut into many parts, so it pays to have fewer blocks.
    """
    k_blocks, v_blocks = ceil_div(D, 64), ceil_div(Dv, 64)
    stage = ceil_div(max(k_blocks, v_blocks) * itemsize, 2) * _PANEL
    tile_stages = 1 if latent else 2
    rows = min(128, max(8, power_of_two(wanted)))
    while True:
        wgmma = card.is_hopper and itemsize == 2
        # For the sums, the scores and the softmax.
        groups = 1 if rows * (v_blocks + 2) // 2 <= 80 else 2
        registers = rows * (ceil_div(v_blocks, groups) * groups + 2) // 2
        fixed = ceil_div(rows * (128 * k_blocks + 168) + 256, 1024) * 1024  # as in struct Shared
        two_fit = fixed + 2 * tile_stages * stage <= card.shared_for_each(2)
        blocks = 2 if groups == 1 and two_fit and not (wgmma and few) else 1
        useful = max(tile_stages + 1, _IN_FLIGHT // blocks // stage)
        stages = min(useful, (card.shared_for_each(blocks) - fixed) // stage)
        if registers <= groups * (160 if wgmma else 96) and stages >= (2 if rows > 16 else 1):
            shared = fixed + stages * stage
            sizes = (k_blocks, v_blocks, latent)
            return Tiles(rows // groups, groups, wgmma, stages, blocks, shared, *sizes)
        rows //= 2


def teams(most: int, requests: int) -> int:
    """Gives up a few teams if requests of like length then need fewer cuts, which cost a merge."""
    near = range(most, most - most // 16 - 1, -1)
    return next((n for n in near if max(n, requests) % max(1, min(n, requests)) == 0), most)
