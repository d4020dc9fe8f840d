"""`PlanBuilder`: what a planner adds its steps to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .device import Card
from .plan import Allocate, Free, Launch, Plan, Step, TorchStep
from .sizes import dense_strides
from .spec import MAX_ALIGNMENT, TensorSpec


def _copy_and_pad(out: Tensor, x: Tensor, dim: int) -> None:
    size = x.shape[dim]
    out.narrow(dim, 0, size).copy_(x)
    out.narrow(dim, size, out.shape[dim] - size).zero_()


class PlanBuilder:
    """Each buffer is allocated just before its first use, and scratch is freed after its last."""

    def __init__(self, card: Card, device: torch.device, input_count: int) -> None:
        self.card = card
        self._device = device
        self._input_count = input_count
        self._allocations: list[Allocate] = []
        self._work: list[Launch | TorchStep] = []

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> TensorSpec:
        """`order` lists the dimensions as they lie in memory, from the outermost."""
        shape = tuple(shape)
        strides = dense_strides(shape, order)
        buffer = self._input_count + len(self._allocations)
        self._allocations.append(Allocate(buffer, shape, strides, dtype))
        return TensorSpec(shape, strides, dtype, self._device, 0, buffer)

    def launch(self, launch: Launch) -> None:
        if launch.blocks:
            self._work.append(launch)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Adds a step in plain PyTorch. `function` must write its results into its arguments."""
        self._work.append(TorchStep(function, arguments))

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
        out = self.empty(shape, dtype)
        self.call(Tensor.zero_, out)
        return out

    def copy(self, out: TensorSpec, x: TensorSpec) -> TensorSpec:
        self.call(Tensor.copy_, out, x)
        return out

    def clone(self, x: TensorSpec) -> TensorSpec:
        return self.copy(self.empty(x.shape, x.dtype), x)

    def contiguous(self, x: TensorSpec) -> TensorSpec:
        return x if x.is_contiguous() else self.clone(x)

    def unit_stride(self, x: TensorSpec) -> TensorSpec:
        """`x`, copied unless its rows are contiguous."""
        return x if x.strides[-1] == 1 else self.contiguous(x)

    def aligned_rows(self, x: TensorSpec) -> TensorSpec:
        """`x`, copied unless its rows can be read 16 bytes at a time."""
        return x if x.strides[-1] == 1 and x.alignment() == MAX_ALIGNMENT else self.clone(x)

    def reshape(self, x: TensorSpec, *shape: int) -> TensorSpec:
        viewed = x.try_view(shape)
        return self.clone(x).view(*shape) if viewed is None else viewed

    def pad(self, x: TensorSpec, dim: int, size: int) -> TensorSpec:
        """`x`, extended with zeros to `size` along `dim`."""
        if x.shape[dim] == size:
            return x
        shape = list(x.shape)
        shape[dim] = size
        out = self.empty(shape, x.dtype)
        self.call(_copy_and_pad, out, x, dim)
        return out

    def finish(self, result: Any) -> Plan:
        """`result` is the op's: None, or one or several specs straight from `empty`."""
        outputs: Any
        if isinstance(result, tuple | list):
            kept = outputs = type(result)([spec.buffer for spec in result])
        else:
            outputs = None if result is None else result.buffer
            kept = [outputs]
        return Plan(self._schedule(kept), len(self._allocations), outputs)

    def _schedule(self, outputs: Sequence[int | None]) -> list[Step]:
        if len(self._work) <= 1:
            return [*self._allocations, *self._work]
        uses = [step.buffers() for step in self._work]
        last_use = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
        frees: dict[int, list[Free]] = {}
        for buffer, i in last_use.items():
            # What the last step uses is freed when the call returns.
            if buffer >= self._input_count and buffer not in outputs and i + 1 < len(uses):
                frees.setdefault(i, []).append(Free(buffer))

        waiting = {allocation.buffer: allocation for allocation in self._allocations}
        steps: list[Step] = []
        for i, step in enumerate(self._work):
            steps += [waiting.pop(buffer) for buffer in uses[i] if buffer in waiting]
            steps.append(step)
            steps += frees.get(i, ())
        return steps + [allocation for buffer, allocation in waiting.items() if buffer in outputs]
