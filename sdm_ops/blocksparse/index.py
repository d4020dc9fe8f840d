"""The form in which a layout reaches the ops: one int32 tensor, and the integers that cut it up.

Exported programs store both, so a change of this form needs a new format and a way from the old.
csrc/blocksparse/layout.cuh explains strips, entries and tasks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.sizes import ceil_div

FORMAT = 1
# The same tables, with lengths that follow from a capacity. Their ends are padding, no strip is
# split, and the last of `row_starts` is how many blocks are in use.
PADDED_FORMAT = 2
STRIP = 128  # rows
SDD_TASK_COLUMNS = 256  # in the entries of one of sdd's tasks
_TASK_FIELDS = 5

# A strip is split if it is this many times the average, but not into parts of less K than this.
_SPLIT_OVER_AVERAGE = 3
_LEAST_SPLIT_K = 512


class Sizes(NamedTuple):
    """`BlockLayout.sizes`. From `blocks` on, each is the length of a table, or a count of slots."""

    format: int
    block: int
    H: int
    rows: int  # of blocks
    columns: int
    blocks: int
    sdd_tasks: int
    row_entries: int
    row_tasks: int
    row_splits: int
    column_entries: int
    column_tasks: int
    column_splits: int
    row_slots: int
    column_slots: int

    def table_shapes(self) -> dict[str, tuple[int, int]]:
        """In the order in which the tables lie in the index."""
        entry_fields = 1 + STRIP // self.block
        return {
            "places": (self.blocks, 3),
            "row_starts": (self.H * self.rows + 1, 1),
            "sdd_tasks": (self.sdd_tasks, _TASK_FIELDS),
            "row_entries": (self.row_entries, entry_fields),
            "row_tasks": (self.row_tasks, _TASK_FIELDS),
            "row_splits": (self.row_splits, _TASK_FIELDS),
            "column_entries": (self.column_entries, entry_fields),
            "column_tasks": (self.column_tasks, _TASK_FIELDS),
            "column_splits": (self.column_splits, _TASK_FIELDS),
        }

    def length(self) -> int:
        return sum([rows * width for rows, width in self.table_shapes().values()])


def tables(index: Tensor, sizes: Sizes) -> dict[str, Tensor]:
    """The index, cut into its tables.

    `places` has the head, row and column of each stored block, and `row_starts` the first block of
    each row of each head, and the end. `Strips` describes the others.
    """
    shapes = sizes.table_shapes()
    pieces = index.contiguous().split([rows * width for rows, width in shapes.values()])
    return {name: x.view(shape) for (name, shape), x in zip(shapes.items(), pieces, strict=True)}


class Strips(NamedTuple):
    """The layout, or its transpose, strip by strip."""

    entries: Tensor  # column, then the stored block or -1 for each block row of the strip
    tasks: Tensor  # head, strip, first and end entry, slot; the longest of each head first
    splits: Tensor  # head, strip, first and end slot, -1; one for each strip that is split
    slots: int
    sdd_tasks: Tensor


def _starts(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def _cut(lengths: Tensor, counts: Tensor, size: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts each run into `counts` pieces of `size`. Returns the pieces' runs, begins and ends."""
    run, starts = torch.repeat_interleave(counts), _starts(lengths)
    size = size[run] if isinstance(size, Tensor) else size
    begin = starts[run] + (torch.arange(len(run), device=run.device) - _starts(counts)[run]) * size
    return run, begin.minimum(starts[run + 1]), (begin + size).minimum(starts[run + 1])


def _entries(
    places: Tensor, H: int, height: int, columns: int, block: int
) -> tuple[Tensor, Tensor]:
    """The entries of `height` strips for each head, and how many each strip has."""
    head, row, column = places.unbind(1)
    strip_blocks, columns = STRIP // block, max(columns, 1)
    strip = head * height + row // strip_blocks
    keys, entry_of_block = (strip * columns + column).unique(return_inverse=True)
    entries = keys.new_full((len(keys), 1 + strip_blocks), -1, dtype=torch.int32)
    entries[:, 0] = keys % columns
    entries[entry_of_block, 1 + row % strip_blocks] = torch.arange(
        len(row), device=row.device
    ).int()
    return entries, torch.bincount(keys // columns, minlength=H * height)


def _task_table(
    height: int, strip: Tensor, begin: Tensor, end: Tensor, slot: Tensor | None = None
) -> Tensor:
    slot = torch.full_like(strip, -1) if slot is None else slot
    return torch.stack([strip // height, strip % height, begin, end, slot], 1)


def _sdd_tasks(height: int, lengths: Tensor, block: int) -> Tensor:
    entries = SDD_TASK_COLUMNS // block
    return _task_table(height, *_cut(lengths, ceil_div(lengths, entries), entries))


def _strips(places: Tensor, H: int, rows: int, columns: int, block: int) -> Strips:
    height = ceil_div(rows * block, STRIP)
    entries, lengths = _entries(places, H, height, columns, block)

    # No task is much longer than the average strip, whatever the longest is.
    average = ceil_div(len(entries), max(len(lengths), 1))
    longest = max(_SPLIT_OVER_AVERAGE * average, _LEAST_SPLIT_K // block)
    parts = ceil_div(lengths, longest).clamp(min=1)
    strip, begin, end = _cut(lengths, parts, ceil_div(lengths, parts))
    is_part = parts[strip] > 1
    tasks = _task_table(height, strip, begin, end, is_part.cumsum(0) * is_part - 1)
    longest_first = (tasks[:, 0] * (longest + 1) + begin - end).argsort(stable=True)

    (split_strips,) = (parts > 1).nonzero(as_tuple=True)
    slots = _starts(parts[split_strips])
    splits = _task_table(height, split_strips, slots[:-1], slots[1:])

    sdd_tasks = _sdd_tasks(height, lengths, block)
    return Strips(entries, tasks[longest_first], splits, int(slots[-1]), sdd_tasks)


def build(mask: Tensor, block: int) -> tuple[Tensor, Sizes]:
    H, rows, columns = mask.shape
    places = mask.nonzero()
    row_starts = _starts(torch.bincount(places[:, 0] * rows + places[:, 1], minlength=H * rows))
    by_rows = _strips(places, H, rows, columns, block)
    by_columns = _strips(places[:, [0, 2, 1]], H, columns, rows, block)
    strip_tables = (by_rows.sdd_tasks, *by_rows[:3], *by_columns[:3])
    counts = (len(places), *map(len, strip_tables), by_rows.slots, by_columns.slots)
    index = torch.cat([table.flatten().int() for table in (places, row_starts, *strip_tables)])
    return index, Sizes(FORMAT, block, H, rows, columns, *counts)


def _least(a: int, b: int) -> int:
    """It adds no guard. Dynamo traces `min` so, and may refuse `sym_min` of plain integers."""
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)


def padded_sizes(shape: Sequence[int], block: int, capacity: int) -> Sizes:
    """Of any mask of this shape with up to `capacity` blocks."""
    H, rows, columns = shape
    row_strips, column_strips = (H * ceil_div(n * block, STRIP) for n in (rows, columns))
    row_entries = _least(capacity, row_strips * columns)
    column_entries = _least(capacity, column_strips * rows)
    sdd_tasks = _least(row_entries, row_strips + row_entries * block // SDD_TASK_COLUMNS)
    sides = row_entries, row_strips, 0, column_entries, column_strips, 0
    return Sizes(PADDED_FORMAT, block, H, rows, columns, capacity, sdd_tasks, *sides, 0, 0)


def build_padded(index: Tensor, mask: Tensor, sizes: Sizes) -> None:
    """The reference for csrc/blocksparse/build_index.cu. The mask is within its capacity."""
    (H, rows, columns), out = mask.shape, tables(index.zero_(), sizes)
    places = mask.nonzero()
    out["places"][: len(places)] = places
    out["row_starts"][:, 0] = _starts(mask.sum(2).flatten())
    out["sdd_tasks"][:, -1] = -1
    sides = ("row", places, rows, columns), ("column", places[:, [0, 2, 1]], columns, rows)
    for side, side_places, down, across in sides:
        height = ceil_div(down * sizes.block, STRIP)
        entries, lengths = _entries(side_places, H, height, across, sizes.block)
        out[f"{side}_entries"][:, 1:] = -1
        out[f"{side}_entries"][: len(entries)] = entries
        out[f"{side}_tasks"][:] = _task_table(
            height, *_cut(lengths, torch.ones_like(lengths), lengths)
        )
        if side == "row":
            tasks = _sdd_tasks(height, lengths, sizes.block)
            out["sdd_tasks"][: len(tasks)] = tasks
