"""Cuts the prompts of a step where snapshots are to be taken.

A recurrent layer runs the pieces one after another, and copies rows between them. So a snapshot
costs no further step, and no other layer knows of it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.sizes import round_up
from .messages import Snapshot


class Prompt(NamedTuple):
    """One request's part of a step."""

    row: int
    begin: int  # among the step's tokens
    end: int
    snapshots: Sequence[Snapshot] = ()

    def cut(self) -> list["_Segment"]:
        edges = [self.begin, *(self.begin + x.tokens for x in self.snapshots), self.end]
        targets = [*(x.row for x in self.snapshots), None]
        spans = zip(itertools.pairwise(edges), targets, strict=True)
        return [_Segment(self.row, a, b, target) for (a, b), target in spans if a < b]


class _Segment(NamedTuple):
    row: int
    begin: int
    end: int
    snapshot_row: int | None = None  # which gets a copy of `row` after it


class Piece(NamedTuple):
    """One ragged call of a recurrent layer, and the copies that follow it."""

    tokens: slice | Tensor  # which of the step's
    rows: Tensor
    cu_seqlens: Tensor
    max_seqlen: int
    copies: tuple[Tensor, Tensor] | None = None  # sources and targets


def to_device(lists: Sequence[Sequence[int]], device: torch.device) -> list[Tensor]:
    """By one copy, which does not wait. Each is aligned alike, so calls share their plans."""
    starts = [0, *itertools.accumulate(round_up(len(x), 4) for x in lists)]
    line = [value for x in lists for value in (*x, *[0] * (-len(x) % 4))]
    on_host = torch.tensor(line, dtype=torch.int32, pin_memory=device.type == "cuda")
    joined = on_host.to(device, non_blocking=True)
    return [joined[start : start + len(x)] for start, x in zip(starts, lists, strict=False)]


def _piece(segments: list[_Segment], end: int | None, device: torch.device) -> Piece:
    """With an `end`, it takes all the tokens up to there, and those between segments as padding."""
    longest, first = max(x.end - x.begin for x in segments), segments[0].begin
    copies = [x for x in segments if x.snapshot_row is not None]
    if end is not None:
        gaps = [_Segment(-1, a.end, b.begin) for a, b in itertools.pairwise(segments)]
        segments = sorted(segments + [x for x in gaps if x.begin < x.end], key=lambda x: x.begin)
    is_contiguous = end is not None or len(segments) == 1
    lists = (
        [] if is_contiguous else [token for x in segments for token in range(x.begin, x.end)],
        [x.row for x in segments],
        [0, *itertools.accumulate(x.end - x.begin for x in segments)],
        [x.row for x in copies],
        [x.snapshot_row or 0 for x in copies],
    )
    gathered, rows, offsets, sources, targets = to_device(lists, device)
    tokens = slice(first, end or segments[0].end) if is_contiguous else gathered
    return Piece(tokens, rows, offsets, longest, (sources, targets) if copies else None)


def cut_prompts(prompts: list[Prompt], end: int, device: torch.device) -> list[Piece]:
    """Piece n holds the nth segment of every prompt. The step's tokens are padded up to `end`."""
    by_number = itertools.zip_longest(*(prompt.cut() for prompt in prompts))
    return [
        _piece([x for x in segments if x is not None], None if number else end, device)
        for number, segments in enumerate(by_number)
    ]
