"""How the Hopper kernel divides a product: pure functions of the shapes and the card."""

import functools
from typing import NamedTuple

from ..runtime.device import Card
from ..runtime.sizes import ceil_div
from .inputs import BLOCK, Mode

_SMS_LEFT_OVER = 12  # on an H100, by clusters of three or six, which lie within one group of SMs
_FAR_BELOW_USUAL = 0.75
_LEAST_MULTICAST_ROWS = 2048  # of an expert: a pair of tiles pads it to a multiple of 256


class Tile(NamedTuple):
    """csrc/gemm/scheduler.cuh explains `multicast` and `split_k`."""

    block_m: int
    block_n: int
    multicast: int = 1
    split_k: int = 1

    @property
    def swap_ab(self) -> bool:
        return self.block_m < 64

    @property
    def consumers(self) -> int:
        return (self.block_n if self.swap_ab else self.block_m) // 64

    @property
    def cluster(self) -> int:
        return self.multicast * self.split_k

    def suits(self, mode: Mode, out_itemsize: int) -> bool:
        # The widest tile lacks registers for a scale for each column, and room to stage float32.
        if self.block_n > 192 and (mode is Mode.WGRAD or out_itemsize > 2):
            return False
        # Multicast goes with the widest tile that a product can have. In float32 it is slower.
        if self.multicast > 1 and self.block_n <= 192:
            return mode is Mode.WGRAD and out_itemsize == 2
        # A run of row_groups starts on a multiple of 128.
        return mode is not Mode.ROW_GROUPS or (self.block_m == BLOCK and self.split_k == 1)


# For a given N and K, one tile is used of each of the first three heights, and eight of the last
# suit a product. So any M takes one of eleven kernels.
_HEIGHTS = (16, 32, 64, 128)
TILES = [
    *(Tile(height, 64, split_k=split_k) for height in _HEIGHTS for split_k in (1, 2, 3, 6)),
    *(Tile(height, 128) for height in _HEIGHTS),
    Tile(128, 192),
    Tile(128, 192, multicast=2),
    Tile(128, 256),
    Tile(128, 256, multicast=2),
]


class Workload(NamedTuple):
    """A product, as far as the choice of a tile depends on it."""

    mode: Mode
    groups: int
    rows: int  # that a group is taken to have
    N: int
    k_blocks: int


class CostModel(NamedTuple):
    """The time of a product on an H100, in microseconds. An area is counted in tiles of 128 x 128.

    `python -m sdm_ops.tools.bench.fit_tiles` fits these again.
    """

    # One k-block.
    multiply_fixed: float = 0.12
    multiply_per_area: float = 0.3
    wgrad_per_area: float = 0.52  # in place of that, as each column has a scale to promote by
    load_per_line: float = 1.8e-3  # of 128 bytes
    load_per_unshared_line: float = 1.6e-3  # where no other block reads the same weights
    load_per_multicast_line: float = 1.4e-3
    load_not_hidden: float = 0.03  # the share of loading that multiplying does not overlap
    # One tile's epilogue.
    store_fixed: float = 0.2
    store_per_split: float = 0.1
    store_per_area: float = 0.15
    reduce_per_area: float = 2.0
    # The whole product.
    weight_bytes_per_us: float = 3e6
    bounds_not_overlapped: float = 0.2  # the share of the lesser bound that adds to the greater
    last_store_per_area: float = 1.5

    def estimate(self, card: Card, work: Workload, tile: Tile) -> float:
        area = tile.block_m * tile.block_n / BLOCK**2
        tiles_down = work.groups * ceil_div(work.rows, tile.block_m * tile.multicast)
        tile_count = tiles_down * ceil_div(work.N, tile.block_n)
        waves = ceil_div(tile_count, _clusters_for_choice(card, tile))

        per_area = self.wgrad_per_area if work.mode is Mode.WGRAD else self.multiply_per_area
        multiplying = self.multiply_fixed + per_area * area
        if tile.multicast > 1:
            per_line = self.load_per_multicast_line
        else:
            per_line = self.load_per_line if tiles_down > 1 else self.load_per_unshared_line
        loading = (tile.block_m + tile.block_n) * per_line
        k_block = max(multiplying, loading) + self.load_not_hidden * loading

        per_area = self.reduce_per_area if tile.split_k > 1 else self.store_per_area
        storing = self.store_fixed + self.store_per_split * tile.split_k + area * per_area
        on_sms = waves * (ceil_div(work.k_blocks, tile.split_k) * k_block + storing)
        weight_bytes = work.groups * work.N * work.k_blocks * BLOCK
        on_memory = weight_bytes / self.weight_bytes_per_us + storing
        lesser, greater = sorted((on_sms, on_memory))
        return greater + self.bounds_not_overlapped * lesser + self.last_store_per_area * area


def resident_clusters(card: Card, tile: Tile) -> int:
    if card.resident_clusters:
        return max(card.resident_clusters[tile.cluster - 1], 1)
    return _usual_clusters(card, tile)


def _usual_clusters(card: Card, tile: Tile) -> int:
    return max((card.sms - (_SMS_LEFT_OVER if tile.split_k > 2 else 0)) // tile.cluster, 1)


def _clusters_for_choice(card: Card, tile: Tile) -> int:
    """The driver's count, where it is far from the usual, as with the H20's small groups of SMs.

    Cards of one type differ a little in that count, but must choose alike: split-K changes bits.
    """
    usual, real = _usual_clusters(card, tile), resident_clusters(card, tile)
    return real if real < _FAR_BELOW_USUAL * usual else usual


def tile_height(work: Workload) -> int:
    if work.mode is Mode.ROW_GROUPS:
        return BLOCK
    # Groups that share M differ in size, and each tile reads all its group's weights.
    most_rows = work.rows * 2 if work.mode is Mode.OFFSETS else work.rows
    return next((height for height in _HEIGHTS if height >= most_rows), _HEIGHTS[-1])


def candidates(mode: Mode, height: int, out_itemsize: int) -> list[Tile]:
    return [tile for tile in TILES if tile.block_m == height and tile.suits(mode, out_itemsize)]


@functools.lru_cache(4096)
def _quickest(card: Card, work: Workload, height: int, out_itemsize: int) -> Tile:
    estimate = functools.partial(CostModel().estimate, card, work)
    return min(candidates(work.mode, height, out_itemsize), key=estimate)


def choose_tile(card: Card, work: Workload, out_itemsize: int) -> Tile:
    # Only whole tiles of rows count, so nearby sizes share their choice.
    mode, groups, rows, N, k_blocks = work
    height = tile_height(work)
    rounded = Workload(mode, groups, ceil_div(rows, height) * height, N, k_blocks)
    return _quickest(card, rounded, height, out_itemsize)


def gated_tile(work: Workload) -> Tile:
    """For SwiGLU in the epilogue, which needs a block of the gate beside the same block of up."""
    multicast = 2 if work.rows >= _LEAST_MULTICAST_ROWS else 1
    return Tile(max(tile_height(work), 64), 2 * BLOCK, multicast)
