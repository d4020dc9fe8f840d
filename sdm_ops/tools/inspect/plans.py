"""Collects the plans that some calls on meta tensors would run on a card."""

from collections.abc import Callable
from typing import Any

import torch

from ...runtime.builder import PlanBuilder
from ...runtime.device import Card
from ...runtime.op import OPS
from ...runtime.plan import Allocate, Launch, Plan
from ...runtime.torch_internals import DispatchMode

MAX_LAUNCHES = 20_000


class _BoundedBuilder(PlanBuilder):
    """Meta tensors can be so large that planning for them would take hours."""

    launches = 0

    def launch(self, launch: Launch) -> None:
        self.launches += 1
        if self.launches > MAX_LAUNCHES:
            raise ValueError(f"expected a call of at most {MAX_LAUNCHES:,} launches, got more")
        super().launch(launch)


def _meta_outputs(plan: Plan) -> Any:
    made = {
        step.buffer: torch.empty_strided(step.shape, step.strides, dtype=step.dtype, device="meta")
        for step in plan.steps
        if type(step) is Allocate
    }
    if isinstance(plan.outputs, tuple | list):
        return type(plan.outputs)(made[buffer] for buffer in plan.outputs)
    return made.get(plan.outputs)


class _Planning(DispatchMode):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        self.plans: list[tuple[str, Plan]] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "sdm":
            return op(*args, **(kwargs or {}))
        name = op.name().removeprefix("sdm::")
        plan = OPS[name].make_plan(self.card, args, _BoundedBuilder)
        self.plans.append((name, plan))
        return _meta_outputs(plan)


def plans_of(calls: Callable[[], object], card: Card) -> list[tuple[str, Plan]]:
    """Each op's name and plan, those of any backward included."""
    with _Planning(card) as planning:
        calls()
    return planning.plans
