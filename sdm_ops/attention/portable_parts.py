"""What the portable kernels of attention's forward and backward share."""

import math

import triton
import triton.language as tl

from .schedule import WORK_WORDS

# As in csrc/attention/prefill/work.cuh: the words of a TileWork. Bands here are never wide.
_WORK_WORDS = tl.constexpr(WORK_WORDS)
REQUEST, TABLE_START, TOKEN, TOKENS = map(tl.constexpr, range(4))
POSITION, BAD, KEY_BEGIN, KEY_END = map(tl.constexpr, range(4, 8))
SPLITS, SPLIT, FIRST_PART = map(tl.constexpr, range(8, 11))
BAND_TILES = tl.constexpr(8)

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def place_of(item, works, tiles, items_per_tile):  # type: ignore[no-untyped-def]
    """An item's TileWork, and which of that tile's items it is."""
    items_per_band = BAND_TILES * items_per_tile
    first_tile = item // items_per_band * BAND_TILES
    band_tiles = tl.minimum(BAND_TILES, tiles - first_tile)
    tile = first_tile + item % items_per_band % band_tiles
    return works + tile.to(tl.int64) * _WORK_WORDS, item % items_per_band // band_tiles


@triton.jit
def load_rows(rows, wanted, size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Zeros for the rows that are not wanted, and from column `size` on."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + columns, wanted[:, None] & (columns < size), 0.0)


@triton.jit
def store_rows(rows, x, live, size):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(rows[:, None] + columns, x.to(rows.dtype.element_ty), live[:, None] & (columns < size))


@triton.jit
def dot(a, b, acc=None):  # type: ignore[no-untyped-def]
    """In `b`'s dtype, and for float32 to its full precision."""
    return tl.dot(a.to(b.dtype), b, acc, input_precision="tf32x3")


@triton.jit
def tanh(x):  # type: ignore[no-untyped-def]
    """Near 0 by its series, where the quotient would cancel."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
