"""What a family gives the benchmark for each of its cases."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from .timing import Call


class Workload(NamedTuple):
    calls: Sequence[Call]  # the same work on each of several sets of inputs
    errors: Callable[[], dict[str, float]]  # relative, of each result against the reference
    tolerance: float
    least_bytes: int  # that any implementation moves through GPU memory in one call
    baseline: Sequence[Call] = ()  # the same work in plain PyTorch
    forward: Call | None = None  # of a training step, to see what it keeps for the backward


class Case(NamedTuple):
    build: Callable[[], Workload]
    peer_us: float  # recorded on PEER_CARD


PEER_CARD = "NVIDIA H100 80GB HBM3"


def relative_error(got: Tensor, expected: Tensor) -> float:
    got, expected = got.detach().double(), expected.detach().double()
    return float((got - expected).norm() / expected.norm())
