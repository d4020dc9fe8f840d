"""An op gives the result of reading all its inputs before it writes, even where they overlap.

Callers overlap them by choice, and so does Inductor, when it drops a `clone()`. An input that lies
within the span of a mutated tensor is copied first.
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from .sizes import span

# (read, written, low, high): they overlap if low < addresses[read] - addresses[written] < high.
OverlapTest = tuple[int, int, int, int]


def overlap_tests(tensors: Sequence[Tensor], mutated: Collection[int]) -> list[OverlapTest]:
    """All that does not depend on the addresses, which a plan can therefore keep."""
    if not mutated:
        return []
    spans = [
        x.nbytes if x.is_contiguous() else span(x.shape, x.stride()) * x.itemsize for x in tensors
    ]
    return [
        (read, written, -read_span, spans[written])
        for written in mutated
        for read, read_span in enumerate(spans)
        if read_span and read not in mutated
    ]


def overlapping(tests: list[OverlapTest], addresses: Sequence[int]) -> list[int]:
    return [
        read
        for read, written, low, high in tests
        if low < addresses[read] - addresses[written] < high
    ]


def with_copies(arguments: Sequence[Any], positions: Collection[int]) -> list[Any]:
    """`positions` counts only the tensors among `arguments`."""
    places = [i for i, argument in enumerate(arguments) if isinstance(argument, Tensor)]
    copied = {places[position] for position in positions}
    return [x.clone() if i in copied else x for i, x in enumerate(arguments)]
