"""The stages of the chunked form, which Hopper's kernels and the portable ones both implement."""

import abc
from typing import ClassVar, NamedTuple

from ...runtime.builder import PlanBuilder
from ...runtime.spec import TensorSpec
from ..inputs import Ends, Prepared, Scaling, Tokens
from .spans import Lists


class Trail(NamedTuple):
    """What a sweep leaves for the chunks' gradients, in the tokens' dtype.

    The forward sweep leaves each token's miss and the states. The reverse one leaves the gradients
    of the values and of the states. A state between two chunks is stored at the later one's first
    token divided by the chunk's size, which no other shares.
    """

    values: TensorSpec  # [B, T, Hv, V]
    between: TensorSpec  # [B, T // chunk + 1, Hv, ...]
    outer: TensorSpec | None  # [N, Hv, ...]: what the sweep started each sequence from


class Shares(NamedTuple):
    """The gradients that take sums over K. A kernel may take K in several parts."""

    q: TensorSpec  # [B, T, Hk, K]
    k: TensorSpec  # [B, T, Hk, K]
    g: TensorSpec  # [parts, B, T, Hv]
    beta: TensorSpec  # [parts, B, T, Hv]


class Stages(abc.ABC):
    """Each method plans one stage of a call."""

    CHUNK: ClassVar[int]  # tokens
    PART: ClassVar[int]  # the columns of K that `gradients` takes at once

    def __init__(
        self,
        plan: PlanBuilder,
        x: Tokens[TensorSpec],
        prepared: Prepared[TensorSpec],
        lists: Lists,
        scaling: Scaling,
        is_ragged: bool,
    ) -> None:
        self.plan, self.x, self.lists, self.scaling = plan, x, lists, scaling
        # A ragged batch's list ends with its padding, which is seldom much work.
        self.sequences = max(lists.sequences.shape[0] - is_ragged, 1)
        self.B, self.T, self.Hv, self.V = x.v.shape
        self.Hk, self.K = x.k.shape[2:]
        self.prepared = self.laid_out(prepared)

    @abc.abstractmethod
    def laid_out(self, prepared: Prepared[TensorSpec]) -> Prepared[TensorSpec]:
        """The same memory, as these kernels index it."""

    @abc.abstractmethod
    def stored(self, states: TensorSpec) -> TensorSpec:
        """`states [N, Hv, K, V]`, with the dimensions that a trail stores them in."""

    @abc.abstractmethod
    def prepare_and_sweep(self, ends: Ends[TensorSpec], y: TensorSpec | None) -> None:
        """Makes each chunk's triangles and weights, and carries the states through the chunks."""

    @abc.abstractmethod
    def leave_trails(
        self, forward: Trail, backward: Trail, initial: TensorSpec | None,
        d_ends: Ends[TensorSpec], dy: TensorSpec,
    ) -> None:  # fmt: skip
        """Carries the states through the chunks again, and their gradients back from the last."""

    @abc.abstractmethod
    def gradients(
        self, out: Tokens[TensorSpec], dy: TensorSpec, forward: Trail, backward: Trail
    ) -> None:
        """All but that of `v`, which the reverse sweep has written."""
