"""Runs an op's GPU path on meta tensors, and compiles what it launches in place of running it."""

import dataclasses
import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ..runtime import checks, cuda, nvrtc
from . import listings
from .listings import MatrixProduct

MAX_LAUNCHES = 20_000


@dataclasses.dataclass
class Kernel:
    name: str
    language: str
    config: dict[str, Any]
    threads: int
    registers: int
    spilled_bytes: int  # a thread's stack, which lies in local memory
    shared_bytes: int
    warnings: list[str]
    find_products: Callable[[], list[MatrixProduct]]  # slow, since it disassembles
    launches: int = 0


class _RunBodies(TorchDispatchMode):
    """Meta tensors would otherwise reach only the ops' fakes."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "sdm":
            op = functools.partial(op.redispatch, torch.DispatchKeySet(torch.DispatchKey.CPU))
        return op(*args, **(kwargs or {}))


_compile = functools.cache(functools.partial(nvrtc.compile_source, line_info=True))


def _cuda_kernel(source: str, name: str, launch: cuda.Launch, arch: str) -> Kernel:
    cubin, log = _compile(source, arch)
    own = log.split(f"entry function '{name}'")[1].split("Compiling entry")[0]
    registers, stack, static = (
        int((re.findall(rf"(\d+) {unit}", own) or [0])[0])
        for unit in ("registers", "bytes stack frame", "bytes smem")
    )
    macros = dict(re.findall(r"#define (\w+) (.*)", source))
    return Kernel(
        *(name, "CUDA", macros, launch.threads, registers, stack, static + launch.shared_bytes),
        re.findall(r"Potential Performance Loss.*", log),
        functools.partial(listings.cuda_products, cubin, name),
    )


def _triton_kernel(function: Any, compiled: Any, arguments: tuple[Any, ...]) -> Kernel:
    given = zip(function.params, arguments, strict=True)
    config = {parameter.name: value for parameter, value in given if parameter.is_constexpr}
    facts, asm = compiled.metadata, compiled.asm
    return Kernel(
        *(compiled.name, "Triton", config | {"num_stages": facts.num_stages}, 32 * facts.num_warps),
        *listings.registers_and_stack(asm["cubin"]),
        facts.shared,
        [],
        functools.partial(listings.triton_products, asm["ttgir"], asm["ptx"]),
    )


def record(card: cuda.Card, call: Callable[[], object]) -> list[Kernel]:
    """The distinct kernels that `call` would launch on `card`, in order of first use."""
    if triton.knobs.runtime.interpret:
        raise ValueError("Triton compiles nothing under TRITON_INTERPRET: unset it")
    makers: list[tuple[object, Callable[[], Kernel]]] = []

    def launched(key: object, make: Callable[[], Kernel]) -> None:
        if len(makers) == MAX_LAUNCHES:
            raise ValueError(f"expected a call of at most {MAX_LAUNCHES:,} launches, got more")
        makers.append((key, make))

    def submit(source: str, name: str, launch: cuda.Launch, *_: object) -> None:
        key = source, name, launch.threads, launch.shared_bytes
        launched(key, lambda: _cuda_kernel(source, name, launch, card.arch))

    def run(self: Any, *arguments: Any, original: Any = JITFunction.run, **options: Any) -> None:
        compiled = original(self, *arguments, **options | {"warmup": True})
        launched(compiled.hash, lambda: _triton_kernel(self, compiled, arguments))

    driver = SimpleNamespace(
        get_current_device=lambda: card.arch,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )
    with (
        mock.patch.multiple(checks, uses_kernels=lambda x: True, checks_values=lambda x: False),
        mock.patch.multiple(cuda, card=lambda d: card, _submit=submit, _encode_map=lambda *x: b""),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", run),
        _RunBodies(),
    ):
        call()
    kernels: dict[object, Kernel] = {}
    for key, make in makers:
        if key not in kernels:
            kernels[key] = make()
        kernels[key].launches += 1
    return list(kernels.values())
