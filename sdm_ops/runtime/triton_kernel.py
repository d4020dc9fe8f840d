"""Triton kernels, as planners use them.

Triton only compiles them. They are launched as the CUDA kernels are, which is quicker than Triton's
own launcher, and needs no C compiler.
"""

import functools
import inspect
import struct
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from .cache import Binary
from .compile import compile_triton
from .device import Card
from .plan import Holes, Launch
from .spec import MAX_ALIGNMENT, TensorSpec

_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_SCRATCH_POINTERS = 2  # which Triton appends to every kernel's parameters
_WORD = 8


class _Type(NamedTuple):
    """What the compiler is told of one argument."""

    name: str
    multiple_of_16: bool = False
    constant: Any = None


def _leaves(types: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], _Type]]:
    """Each type in nested tuples, with its path, by which Triton names it."""
    if type(types) is _Type:
        yield path, types
    else:
        for i, inner in enumerate(types):
            yield from _leaves(inner, (*path, i))


def _names(types: Any) -> Any:
    return types.name if type(types) is _Type else tuple(map(_names, types))


class TritonKernel:
    """A `TritonFunction`, specialised to the types of its arguments."""

    cluster = 1
    pdl = False

    def __init__(self, function: "TritonFunction", types: Any, warps: int, stages: int) -> None:
        self.function = function
        self.name = function.name
        self.threads = 32 * warps
        self.types = dict(zip(function.parameters, types, strict=True))
        self.options = {"num_warps": warps, "num_stages": stages, **function.options}
        self.config: dict[str, Any] = {
            name: self.types[name].constant for name in function.constexprs
        } | {"num_stages": stages}
        passed = [leaf.name for _, leaf in _leaves(types) if leaf.name != "constexpr"]
        sizes = [4 if name in ("i32", "fp32") else 8 for name in passed] + [8] * _SCRATCH_POINTERS
        self.layout = [(i * _WORD, size) for i, size in enumerate(sizes)]
        formats = "".join("f4x" if name == "fp32" else "q" for name in passed)
        self.format = struct.Struct(f"{formats}{_WORD * _SCRATCH_POINTERS}x")

    def __repr__(self) -> str:
        constexprs = " ".join(f"{name}={value}" for name, value in self.config.items())
        return f"{self.name} ({constexprs})"

    def compile(self, card: Card) -> Binary:
        if triton.knobs.runtime.interpret:
            raise ValueError("Triton compiles nothing under TRITON_INTERPRET: unset it")
        leaves = dict(_leaves(tuple(self.types.values())))
        source = ASTSource(
            self.function.jitted,
            {name: _names(types) for name, types in self.types.items()},
            {path: leaf.constant for path, leaf in leaves.items() if leaf.name == "constexpr"},
            {path: [["tt.divisibility", 16]] for path, x in leaves.items() if x.multiple_of_16},
        )
        return compile_triton(repr(self), source, card, self.options)


_specialised = functools.cache(TritonKernel)
_type = functools.cache(_Type)  # quicker than making one


def _integer_type(value: int, varies: bool) -> _Type:
    """By Triton's own rules."""
    if value == 1 and not varies:
        return _type("constexpr", False, 1)
    return _type("i32" if -(2**31) <= value < 2**31 else "i64", not varies and value % 16 == 0)


@functools.lru_cache(4096)
def _integers(values: int | tuple[int, ...], varies: bool) -> tuple[Any, list[int]]:
    """The types of one or several, and those among them that are passed."""
    if not isinstance(values, tuple):
        types, passed = _integers((values,), varies)
        return types[0], passed
    types = tuple([_integer_type(value, varies) for value in values])
    return types, [x for x, kind in zip(values, types, strict=True) if kind.name != "constexpr"]


def _classify(value: Any, varies: bool, words: list[Any], holes: Holes) -> Any:
    """The type of a run-time argument. Also appends what is to be passed."""
    if type(value) is TensorSpec:
        holes[len(words)] = (len(words), value.buffer, value.offset)
        words.append(0)
        aligned = (value.misalignment + value.offset) % MAX_ALIGNMENT == 0
        return _type(_POINTER_TYPES[value.dtype], aligned)
    if isinstance(value, tuple) and not isinstance(value[0], int):
        return tuple([_classify(item, varies, words, holes) for item in value])
    if isinstance(value, (int, tuple)):
        types, passed = _integers(value, varies)
        words += passed
        return types
    if value is None:
        return _type("constexpr")
    if isinstance(value, float):
        words.append(value)
        return _type("fp32")
    raise TypeError(f"sdm_ops: a Triton kernel cannot take {value!r}")


class TritonFunction:
    """Calling it with a number of programs, and with its arguments by name, gives a `Launch`."""

    def __init__(
        self, function: Callable[..., None], varying: Collection[str], options: dict[str, int]
    ) -> None:
        self.name = function.__name__
        self.options = options
        self.jitted = triton.jit(function)
        self.varying = frozenset(varying)
        self.parameters = dict(inspect.signature(function).parameters)
        self.constexprs = [n for n, p in self.parameters.items() if p.annotation is tl.constexpr]

    def __call__(self, programs: int, /, *, warps: int, stages: int, **arguments: Any) -> Launch:
        if arguments.keys() != self.parameters.keys():
            expected, got = list(self.parameters), list(arguments)
            raise TypeError(f"sdm_ops: kernel {self.name} takes {expected}, got {got}")
        words: list[Any] = []
        holes: Holes = {}
        types = [
            _type("constexpr", False, arguments[name])
            if name in self.constexprs
            else _classify(arguments[name], name in self.varying, words, holes)
            for name in self.parameters
        ]
        kernel = _specialised(self, tuple(types), warps, stages)
        return Launch(kernel, programs, 0, arguments, kernel.format.pack(*words), holes, {})


def triton_kernel(
    varying: Collection[str] = (), **options: int
) -> Callable[[Callable[..., None]], TritonFunction]:
    """In place of `triton.jit`, with `options` for the compiler.

    No kernel is specialised to the integers named in `varying`.
    """
    return lambda function: TritonFunction(function, varying, options)
