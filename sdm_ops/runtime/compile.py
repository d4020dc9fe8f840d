"""Compiles CUDA sources with NVRTC, and Triton kernels with Triton. Neither needs a GPU."""

import functools
import io
import re
import tempfile
import threading
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .cache import Binary, cached
from .device import Card
from .driver import cuda_core

_NVRTC_OPTIONS = {
    "name": "sdm_ops.cu",
    "std": "c++17",
    "device_as_default_execution_space": True,
    "ptxas_options": ["-v"],
}
_SHARED_SIZE_SYMBOL = re.compile(rb"shared_storage_bytesILi(\d+)E")  # see csrc/common/base.cuh
_VERSION_PROBE = """
template <int, int, int> __device__ char version;
template __device__ char version<__CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__, __CUDACC_VER_BUILD__>;
"""

_triton_lock = threading.Lock()


def exported_shared_bytes(binary: bytes) -> int:
    found = _SHARED_SIZE_SYMBOL.search(binary)
    return int(found[1]) if found else 0


def run_nvrtc(source: str, arch: str, **more_options: bool) -> Binary:
    core = cuda_core()
    options = core.ProgramOptions(arch=arch, **_NVRTC_OPTIONS, **more_options)
    log = io.StringIO()
    cubin = bytes(core.Program(source, "c++", options).compile("cubin", logs=log).code)
    return Binary(cubin, exported_shared_bytes(cubin), {"log": log.getvalue()})


@functools.cache
def nvrtc_version() -> str:
    """In full, from the name of a symbol. `nvrtcVersion` leaves out the build number."""
    from cuda.pathfinder import DynamicLibNotFoundError

    try:
        cubin = run_nvrtc(_VERSION_PROBE, "sm_80").cubin
    except DynamicLibNotFoundError as error:
        advice = "A CUDA build of torch brings it. Beside a CPU build, install the extra `nvrtc`."
        raise RuntimeError(f"sdm_ops found no NVRTC. {advice}") from error
    return b".".join(re.findall(rb"versionILi(\d+)ELi(\d+)ELi(\d+)E", cubin)[0]).decode()


def _inspection_options() -> dict[str, bool]:
    """From 12.9 on, NVRTC may take a binary from the driver's cache, and then has no log of it."""
    has_cache = tuple(map(int, nvrtc_version().split("."))) >= (12, 9)
    return {"lineinfo": True, "no_cache": has_cache}


def compile_cuda(title: str, source: str, card: Card, for_inspection: bool = False) -> Binary:
    """`for_inspection` adds line numbers, and makes sure of the assembler's log."""
    options = _inspection_options() if for_inspection else {}
    key = f"NVRTC {nvrtc_version()} {_NVRTC_OPTIONS | options} {card.arch}\n{source}"
    return cached(f"{title} for {card.arch}", key, lambda: run_nvrtc(source, card.arch, **options))


@functools.cache
def _triton_workspace() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sdm_ops_triton_")


def _run_triton(source: ASTSource, card: Card, options: dict[str, int]) -> Binary:
    """Triton insists on writing its own cache, so for this compile that is a temporary folder."""
    with _triton_lock, triton.knobs.cache.scope():
        # Assigning the attribute would change the environment too, under the other threads.
        vars(triton.knobs.cache)["dir"] = _triton_workspace().name
        compiled = triton.compile(source, GPUTarget("cuda", card.capability, 32), options)
    assert not compiled.metadata.global_scratch_size, "the launcher passes no scratch"
    listings = {name: compiled.asm[name] for name in ("ttgir", "ptx")}
    return Binary(compiled.asm["cubin"], compiled.metadata.shared, listings)


def compile_triton(title: str, source: Any, card: Card, options: dict[str, int]) -> Binary:
    facts = (source.fn.cache_key, source.signature, source.constants, source.attrs, options)
    key = f"Triton {triton.__version__} {card.arch} {facts}"
    return cached(f"{title} for {card.arch}", key, lambda: _run_triton(source, card, options))
