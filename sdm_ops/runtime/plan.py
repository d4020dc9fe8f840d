"""A plan is all that one call does on the GPU, worked out from a description of its arguments.

It is a value, and holds no tensor. Its buffers are numbered: first the call's tensors, and then
those that it allocates. launch.py runs it.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from .cache import Binary
from .device import Card
from .spec import TensorSpec
from .tma import TensorMapSpec

# By place in the packed arguments, counted in words of 8 bytes: (that word, buffer, byte offset).
Holes = dict[int, tuple[int, int, int]]


class Kernel(Hashable, Protocol):
    """One specialisation of a CUDA or Triton kernel. Equal ones are the same object."""

    name: str
    config: dict[str, Any]  # its settings or constexprs
    threads: int
    cluster: int  # blocks
    pdl: bool  # whether it may start before the previous kernel ends
    layout: list[tuple[int, int]]  # each parameter's offset in the packed arguments, and its size

    def compile(self, card: Card) -> Binary: ...


class Launch(NamedTuple):
    """Grids have one dimension, since only x reaches past 65,535."""

    kernel: Kernel
    blocks: int
    shared_bytes: int  # dynamic, besides what the kernel's binary asks for
    arguments: dict[str, Any]  # as the planner gave them
    packed: bytes  # the same as the kernel takes them, but for the addresses
    holes: Holes
    tensor_maps: dict[int, TensorMapSpec]  # by byte offset: these too need an address

    def buffers(self) -> list[int]:
        of_maps = [spec.tensor.buffer for spec in self.tensor_maps.values()]
        return [buffer for _, buffer, _ in self.holes.values()] + of_maps

    def __str__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.kernel.name}<<<{self.blocks}, {self.kernel.threads}>>>({given})"


class TorchStep(NamedTuple):
    """A call of plain PyTorch, in which each `TensorSpec` stands for that view of its buffer."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def buffers(self) -> list[int]:
        return [spec.buffer for spec in _specs_in(self.arguments)]

    def __str__(self) -> str:
        return f"{self.function.__name__}{self.arguments}"


class Allocate(NamedTuple):
    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"%{self.buffer} = empty({list(self.shape)}, {self.dtype})"


class Free(NamedTuple):
    buffer: int

    def __str__(self) -> str:
        return f"free %{self.buffer}"


Step = Launch | TorchStep | Allocate | Free


class Plan(NamedTuple):
    steps: list[Step]
    allocations: int
    outputs: Any  # the op's result, with a buffer's number in place of each tensor

    def launches(self) -> list[Launch]:
        return [step for step in self.steps if type(step) is Launch]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.steps), f"return {self.outputs}"])


def _specs_in(arguments: tuple[Any, ...] | list[Any]) -> Iterator[TensorSpec]:
    for argument in arguments:
        if type(argument) is TensorSpec:
            yield argument
        elif isinstance(argument, tuple | list):
            yield from _specs_in(argument)
