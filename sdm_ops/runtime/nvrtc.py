"""Compiles the sources in csrc/ to cubins with NVRTC, through a disk cache."""

import contextlib
import functools
import hashlib
import os
import uuid
from pathlib import Path
from typing import Any

CSRC = Path(__file__).parents[1] / "csrc"
_DIGEST_BYTES = hashlib.sha256().digest_size


def unwrap(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-python call, which returns its status first."""
    status, *values = result
    if status:
        raise RuntimeError(f"sdm_ops: CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


def compile_source(source: str, arch: str, line_info: bool = False) -> tuple[bytes, str]:
    """The cubin, and the compiler's log with each kernel's registers and spills."""
    from cuda.bindings import nvrtc

    options = [f"-arch={arch}", "-std=c++17", "-default-device", f"-I{CSRC}", "-Xptxas=-v"]
    options += ["-lineinfo"] * line_info
    program = unwrap(nvrtc.nvrtcCreateProgram(source.encode(), b"sdm_ops.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(unwrap(nvrtc.nvrtcGetProgramLogSize(program)))
        unwrap(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"sdm_ops: NVRTC failed for {arch}:\n{source}\n{log.decode()}")
        cubin = bytearray(unwrap(nvrtc.nvrtcGetCUBINSize(program)))
        unwrap(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _toolchain_digest() -> str:
    """Covers all that shapes a cubin besides its source: the includes, the options and NVRTC."""
    from cuda.bindings import nvrtc

    digest = hashlib.sha256(str(unwrap(nvrtc.nvrtcVersion())).encode())
    for path in [Path(__file__), *sorted(CSRC.rglob("*.cu*"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cached_cubin(source: str, arch: str) -> bytes:
    """Compiles once for all processes. A damaged or unwritable cache only costs a compile."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sdm_ops")
    directory = Path(os.path.expanduser(os.environ.get("SDM_OPS_CACHE_DIR") or default))
    path = directory / hashlib.sha256(f"{_toolchain_digest()}{arch}{source}".encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    cubin, _ = compile_source(source, arch)
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        partial.replace(path)
    return cubin
