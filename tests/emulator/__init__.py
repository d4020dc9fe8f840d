"""Runs the GPU path on CPU tensors: CUDA sources through g++, Triton in its interpreter."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from sdm_ops.runtime import checks, cuda, nvrtc

HERE = Path(__file__).parent
# Few SMs, because blocks run one after another.
HOPPER, SMALLEST = cuda.Card(90, 4, 227 * 1024), cuda.Card(89, 4, 99 * 1024)


@functools.cache
def _load(source, name):
    source += f"""extern "C" int run(void** arguments, int blocks, int size, int shared, int n) {{
        return emulator::launch({name}, arguments, blocks, size, shared, n); }}"""
    flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing"]
    flags += ["-fno-gnu-unique", "-Wl,-Bsymbolic", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
    flags += ["-fno-exceptions", "-fno-threadsafe-statics", "-fno-asynchronous-unwind-tables"]
    libraries = ["-nodefaultlibs", "-lm", "-lgcc", "-lc"]  # libstdc++ is slow to link
    command = ["g++", *flags, f"-I{HERE}", f"-I{nvrtc.CSRC}", "-xc++", "-", *libraries, "-o"]
    headers = [path.read_text() for path in sorted(HERE.glob("*.cuh"))]
    parts = [source, *flags, nvrtc._toolchain_digest(), *headers]
    directory = Path(tempfile.gettempdir(), f"sdm_ops_emulator_{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    library = directory / hashlib.sha256("".join(parts).encode()).hexdigest()
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, partial], input=source, text=True, check=True)
        partial.replace(library)
    return ctypes.CDLL(library)


def _submit(source, name, launch, arguments, device):
    assert launch.shared_bytes <= cuda.card(device).shared_bytes
    stuck = _load(source, name).run(ctypes.c_void_p(arguments), *launch[:3], launch.cluster)
    assert not stuck, f"{name} has a barrier that some threads never reach"


def _tensor_map(pointer, sizes, strides, height, device):
    assert all(step % 16 == 0 for step in (pointer, *strides[1:])) and 0 < height <= 256
    return struct.pack("8q", pointer, *sizes, *strides, height)


def _convert_float(data, source, target, rounding):
    """Triton's interpreter truncates where the hardware rounds."""
    types = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
    types[tl.float8e4nv] = torch.float8_e4m3fn
    values = torch.from_numpy(np.array(data).reshape(-1)).view(types[source]).to(types[target])
    bits = values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}")
    return bits.reshape(data.shape)


def _dot(builder, a, b, *rest, original=interpreter.InterpreterBuilder.create_dot):
    """The interpreter would multiply the raw bits of bfloat16."""
    wide = (
        builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b)
    )
    return original(builder, *wide, *rest)


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Lets loops have run-time bounds under NumPy 2.4."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


@contextlib.contextmanager
def kernels_on_cpu(submit=_submit, card=HOPPER):
    # The interpreter spends much of its time on overflow checks, whose results it then drops.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(builder, "options", options),
        mock.patch.object(checks, "uses_kernels", lambda tensor: True),
        mock.patch.object(cuda, "_submit", submit),
        mock.patch.object(cuda, "_encode_map", _tensor_map),
        mock.patch.object(cuda, "card", lambda device: card),
        mock.patch.object(interpreter, "_convert_float", _convert_float),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
    ):
        yield
