"""What a family gives the benchmark for each of its cases."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .timing import COLD_BYTES, Call, Timer, in_graph


class Workload(NamedTuple):
    calls: Sequence[Call]  # the same work on each of several sets of inputs
    errors: Callable[[], dict[str, float]]  # relative, of each result against the reference
    tolerance: float
    least_bytes: int = 0  # that any implementation moves through GPU memory in one call
    baselines: Mapping[str, Sequence[Call]] = {}  # the same work by other means
    forward: Call | None = None  # of a training step, to see what it keeps for the backward
    only_reads: bool = False  # nearly all of `least_bytes`, which is faster than copying
    operations: tuple[torch.dtype, int] = (torch.bfloat16, 0)  # for the tensor cores
    timer: Timer = in_graph
    tokens: int | None = None  # that one call generates


class Case(NamedTuple):
    build: Callable[[], Workload]
    peer_us: float | None = None  # recorded on PEER_CARD
    in_mean: bool = True  # whether it counts towards its family's geometric mean


PEER_CARD = "NVIDIA H100 80GB HBM3"


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cold_sets(make: Callable[[], tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Enough sets of inputs that none is still in L2 when its turn comes again."""
    first = make()
    return [first, *(make() for _ in range(COLD_BYTES // sum(x.nbytes for x in first)))]


def relative_error(got: Tensor, expected: Tensor) -> float:
    got, expected = got.detach().double(), expected.detach().double()
    return float((got - expected).norm() / expected.norm())
