"""The ways in which an op's body is run.

A body checks its arguments, makes its outputs and names the two functions that fill them: a
reference and a planner. Its first parameter, a `Call`, decides what comes of that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .builder import PlanBuilder
from .checks import Checker

Reference = Callable[..., object]
Planner = Callable[..., object]  # takes a PlanBuilder, and then what the reference takes


class Call:
    """This kind only checks, and makes outputs. It is the op's fake."""

    def __init__(self, check: Checker, like: Tensor) -> None:
        self.check = check
        self._like = like

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> Tensor:
        """An output. `order` lists its dimensions as they lie in memory, from the outermost."""
        if order is None:
            return self._like.new_empty(shape, dtype=dtype)
        return torch.empty_permuted(shape, list(order), dtype=dtype, device=self._like.device)

    def check_values(self, check: Callable[..., None], *arguments: Any) -> None:
        """Calls `check(op's name, *arguments)`, where index values may be read."""

    def run(self, reference: Reference, planner: Planner, *arguments: Any) -> None:
        """Does the op's work, by one function or the other."""

    def fill(self, reference: Reference, planner: Planner, out: Tensor, *arguments: Any) -> None:
        """`run`, unless `out` is empty."""


class ValueCheckCall(Call):
    """Also checks index values: `SDM_OPS_CHECK=1` does this before a plan runs."""

    def check_values(self, check: Callable[..., None], *arguments: Any) -> None:
        check(self.check.op, *arguments)


class _WorkingCall(Call):
    def fill(self, reference: Reference, planner: Planner, out: Tensor, *arguments: Any) -> None:
        if 0 not in out.shape:
            self.run(reference, planner, out, *arguments)


class ReferenceCall(ValueCheckCall, _WorkingCall):
    """Computes the result in plain PyTorch."""

    def run(self, reference: Reference, planner: Planner, *arguments: Any) -> None:
        reference(*arguments)


class PlanningCall(_WorkingCall):
    """Builds a plan. The body gets a `TensorSpec` in place of each tensor."""

    def __init__(self, check: Checker, builder: PlanBuilder) -> None:
        self.check = check
        self.builder = builder

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> Any:
        return self.builder.empty(shape, dtype, order)

    def run(self, reference: Reference, planner: Planner, *arguments: Any) -> None:
        planner(self.builder, *arguments)
