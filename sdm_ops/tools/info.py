"""`sdm-ops info`: what is installed, what it will run on, and what is wrong if anything is."""

import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch

from .. import __version__, merge_attention
from ..runtime import driver
from ..runtime.cache import cache_directory
from ..runtime.compile import nvrtc_version
from ..runtime.device import KNOWN_CARDS, card_of

_PACKAGES = ("torch", "triton", "cuda-bindings", "cuda-core")
_VARIABLES = ("SDM_OPS_CACHE_DIR", "SDM_OPS_CHECK", "SDM_OPS_LOG")
_LEAST_DRIVER = (12, 4)  # for cuKernelGetParamInfo

# Returns what it found, or raises to say what is wrong.
_Probe = Callable[[], str]


def _cache() -> str:
    directory = cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        advice = "so each process compiles again: set SDM_OPS_CACHE_DIR"
        raise RuntimeError(f"{directory} is not writable ({error.strerror}), {advice}") from None
    sizes = [path.stat().st_size for path in directory.rglob("*") if path.is_file()]
    return f"{directory}: {len(sizes):,} kernels, {sum(sizes) / 2**20:,.1f} MiB"


def _driver() -> str:
    number = driver.unwrap(driver.bindings().cuDriverGetVersion())
    version = number // 1000, number % 1000 // 10
    needed = max(_LEAST_DRIVER, (int(nvrtc_version().split(".")[0]), 0))
    if version < needed:
        raise RuntimeError("it supports CUDA {}.{}, and needs {}.{}".format(*version, *needed))
    return "supports CUDA {}.{}".format(*version)


def _no_gpu() -> str:
    cause = "finds no GPU" if torch.version.cuda else "is a CPU build"
    return f"none, since torch {cause}. The ops run as plain PyTorch."


def _kernels(index: int) -> str:
    card = card_of(index)
    if card.is_hopper:
        return "Hopper's own, with wgmma and TMA"
    fp8 = "Triton for the FP8 products" if card.has_fp8 else "no FP8 products"
    claimed = "only been compiled" if card.arch in KNOWN_CARDS else "not been tested"
    return f"the portable ones, with mma.sync, and {fp8}. They have {claimed} for {card.arch}."


def _gpu(index: int) -> str:
    card = card_of(index)
    facts = (
        f"sm_{card.capability}, {card.sms} SMs, {card.shared_bytes // 1024} KiB of shared memory"
    )
    return f"{torch.cuda.get_device_name(index)}: {facts}"


def _trial(index: int) -> str:
    outs = torch.tensor([1.0, 3.0], device=f"cuda:{index}").view(2, 1, 1, 1)
    if (got := merge_attention(outs, torch.zeros_like(outs[..., 0]))[0].item()) != 2:
        raise RuntimeError(f"a kernel gave {got} for the mean of 1 and 3")
    return "a kernel compiled, ran and gave the right result"


def _probes() -> Iterator[tuple[str, _Probe]]:
    yield "sdm_ops", lambda: __version__
    yield "Python", platform.python_version
    for package in _PACKAGES:
        yield package, partial(importlib.metadata.version, package)
    yield "NVRTC", nvrtc_version
    yield "cache", _cache
    for name in filter(os.environ.__contains__, _VARIABLES):
        yield name, partial(os.environ.__getitem__, name)
    if not torch.cuda.is_available():
        yield "GPU", _no_gpu
        return
    yield "driver", _driver
    for index in range(torch.cuda.device_count()):
        yield f"GPU {index}", partial(_gpu, index)
        yield "  kernels", partial(_kernels, index)
        yield "  trial", partial(_trial, index)


def run() -> bool:
    """Returns whether all is well."""
    problems = 0
    for label, probe in _probes():
        try:
            found = probe()
        except Exception as error:  # whatever breaks is what the user is here to learn
            found = f"PROBLEM: {error}"
            problems += 1
        print(f"{label:18}{found}", flush=True)
    print(f"\nProblems found: {problems}." if problems else "\nNothing is wrong.")
    return not problems
