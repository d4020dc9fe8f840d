"""The form in which a layout reaches the ops: one int32 tensor, and the integers that cut it up.

Exported programs store both, so a change of this form needs a new `FORMAT` and a way from the old.
csrc/blocksparse/tile.cuh explains strips and entries.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.sizes import ceil_div

FORMAT = 1
STRIP, SAMPLE = 128, 256  # lines in a strip, and in the entries of one of sdd's tasks
_LEAST_PART = 512  # values of K below which a strip is not worth cutting


class Sizes(NamedTuple):
    format: int
    block: int
    H: int
    rows: int
    columns: int
    blocks: int
    samples: int
    row_entries: int
    row_tasks: int
    row_joins: int
    column_entries: int
    column_tasks: int
    column_joins: int
    row_slots: int
    column_slots: int

    def shapes(self) -> list[tuple[int, int]]:
        """Of the tables of `Index`."""
        entry = 1 + STRIP // self.block
        counts = (self.blocks, self.H * self.rows + 1, *self[6:13])
        return list(zip(counts, (3, 1, 5, entry, 5, 5, entry, 5, 5), strict=True))


class Strips(NamedTuple):
    """The layout, or its transpose, strip by strip."""

    entries: Tensor  # column, then the stored block or -1 for each row of the strip
    tasks: Tensor  # head, strip, first and end entry, slot; long strips are cut into several
    joins: Tensor  # head, strip, first and end slot, -1; one for each strip that is cut
    slots: int


class Index(NamedTuple):
    sizes: Sizes
    places: Tensor  # head, row and column of each stored block
    starts: Tensor  # the first block of each row of each head, and the end
    samples: Tensor  # sdd's tasks
    by_rows: Strips
    by_columns: Strips

    @classmethod
    def open(cls, index: Tensor, integers: Sequence[int]) -> "Index":
        sizes = Sizes(*integers)
        shapes = sizes.shapes()
        flat = index.contiguous().split([rows * width for rows, width in shapes])
        t = [table.view(shape) for table, shape in zip(flat, shapes, strict=True)]
        by_rows = Strips(t[3], t[4], t[5], sizes.row_slots)
        by_columns = Strips(t[6], t[7], t[8], sizes.column_slots)
        return cls(sizes, t[0], t[1][:, 0], t[2], by_rows, by_columns)


def _starts(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def _cut(lengths: Tensor, counts: Tensor, size: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts each run into `counts` pieces of `size`. Returns the pieces' runs, begins and ends."""
    run, starts = torch.repeat_interleave(counts), _starts(lengths)
    size = size[run] if isinstance(size, Tensor) else size
    begin = starts[run] + (torch.arange(len(run), device=run.device) - _starts(counts)[run]) * size
    return run, begin.minimum(starts[run + 1]), (begin + size).minimum(starts[run + 1])


def _strips(places: Tensor, H: int, rows: int, columns: int, block: int) -> tuple[Strips, Tensor]:
    """Also returns sdd's tasks."""
    (head, row, column), stacked = places.unbind(1), STRIP // block
    height, columns = ceil_div(rows, stacked), max(columns, 1)
    keys, entry = ((head * height + row // stacked) * columns + column).unique(return_inverse=True)
    entries = keys.new_full((len(keys), 1 + stacked), -1, dtype=torch.int32)
    entries[:, 0] = keys % columns
    entries[entry, 1 + row % stacked] = torch.arange(len(row), device=row.device).int()
    lengths = torch.bincount(keys // columns, minlength=H * height)

    def table(strip: Tensor, begin: Tensor, end: Tensor, slot: Tensor | None = None) -> Tensor:
        slot = torch.full_like(strip, -1) if slot is None else slot
        return torch.stack([strip // height, strip % height, begin, end, slot], 1)

    # No task is much longer than the average strip, whatever the longest is.
    longest = max(3 * ceil_div(len(keys), max(len(lengths), 1)), _LEAST_PART // block)
    counts = (-(-lengths // longest)).clamp(min=1)
    strip, begin, end = _cut(lengths, counts, -(-lengths // counts))
    is_part, (cut,) = counts[strip] > 1, (counts > 1).nonzero(as_tuple=True)
    tasks = table(strip, begin, end, is_part.cumsum(0) * is_part - 1)
    order = (tasks[:, 0] * (longest + 1) + begin - end).argsort(stable=True)
    slots, each = _starts(counts[cut]), SAMPLE // block
    strips = Strips(entries, tasks[order], table(cut, slots[:-1], slots[1:]), int(slots[-1]))
    return strips, table(*_cut(lengths, -(-lengths // each), each))


def build(mask: Tensor, block: int) -> tuple[Tensor, Sizes]:
    (H, rows, columns), places = mask.shape, mask.nonzero()
    by_rows, samples = _strips(places, H, rows, columns, block)
    by_columns, _ = _strips(places[:, [0, 2, 1]], H, columns, rows, block)
    starts = _starts(torch.bincount(places[:, 0] * rows + places[:, 1], minlength=H * rows))
    counted = (samples, *by_rows[:3], *by_columns[:3])
    counts = (len(places), *map(len, counted), by_rows.slots, by_columns.slots)
    sizes = Sizes(FORMAT, block, H, rows, columns, *counts)
    return torch.cat([table.flatten().int() for table in (places, starts, *counted)]), sizes
