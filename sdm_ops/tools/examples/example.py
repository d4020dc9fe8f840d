"""What an example is, and how it draws its tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = dict[str, Any]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


class Draw:
    """Makes tensors with the same values on any device. On the meta device they cost nothing."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.generator = torch.Generator().manual_seed(seed)

    def _make(self, dtype: torch.dtype, shape: Sequence[int], fill: Callable[[], Tensor]) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        return fill().to(self.device, dtype).contiguous()

    def normal(self, dtype: torch.dtype, *shape: int, std: float = 1.0) -> Tensor:
        return self._make(dtype, shape, lambda: torch.randn(shape, generator=self.generator) * std)

    def uniform(
        self, dtype: torch.dtype, *shape: int, low: float = 0.0, high: float = 1.0
    ) -> Tensor:
        def fill() -> Tensor:
            return torch.empty(shape).uniform_(low, high, generator=self.generator)

        return self._make(dtype, shape, fill)

    def distinct(self, end: int, *shape: int) -> Tensor:
        """Indices below `end` that differ along the last dimension."""

        def fill() -> Tensor:
            return torch.rand(*shape[:-1], end, generator=self.generator).topk(shape[-1]).indices

        return self._make(torch.int32, shape, fill)

    def steps(self, count: int, first: int, step: int = 0) -> Tensor:
        return self._make(torch.int32, (count,), lambda: first + step * torch.arange(count))


class Example(NamedTuple):
    op: str
    make: Callable[..., Arguments]  # from a Draw and the options
    differentiable: Sequence[str]
    variants: Sequence[dict[str, Any]]  # options that between them reach all the op's kernels
    other_sizes: Sequence[dict[str, Any]]  # that build those kernels in their most demanding forms

    def arguments(self, draw: Draw, **options: Any) -> Arguments:
        arguments = self.make(draw, **options)
        for name in self.differentiable:
            if arguments.get(name) is not None:
                arguments[name].requires_grad_()
        return arguments

    def run(self, draw: Draw, **options: Any) -> None:
        """Calls the op, and then its backward if it has one."""
        result = getattr(torch.ops.sdm, self.op)(**self.arguments(draw, **options))
        if self.differentiable:
            first = result[0] if isinstance(result, tuple) else result
            first.backward(draw.normal(first.dtype, *first.shape))


EXAMPLES: dict[str, Example] = {}
_Make = Callable[..., Arguments]


def example(
    *variants: dict[str, Any],
    differentiable: Sequence[str] = (),
    other_sizes: Sequence[dict[str, Any]] = (),
) -> Callable[[_Make], _Make]:
    def register(make: _Make) -> _Make:
        op = make.__name__
        EXAMPLES[op] = Example(op, make, differentiable, variants or [{}], other_sizes)
        return make

    return register
