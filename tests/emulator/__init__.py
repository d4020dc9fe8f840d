"""An executor for CPU tensors: it runs CUDA sources through g++, and Triton in its interpreter."""

import ctypes
import functools
import hashlib
import os
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from sdm_ops.runtime.compile import exported_shared_bytes
from sdm_ops.runtime.cuda_kernel import CudaKernel
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.runtime.launch import ArgumentBuffer, Executor, materialise
from sdm_ops.runtime.sources import SOURCES
from sdm_ops.runtime.tma import TENSOR_MAP_BYTES

from .interpreter import mended_interpreter

HERE = Path(__file__).parent
STAND_INS = {str(path.relative_to(HERE)): path.read_text() for path in HERE.rglob("*.cuh")}
# Few SMs, because blocks run one after another.
HOPPER = KNOWN_CARDS["sm_90"]._replace(sms=4)

FLAGS = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
FLAGS += ["-Wl,-Bsymbolic", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-exceptions"]
FLAGS += ["-fno-threadsafe-statics", "-fno-asynchronous-unwind-tables", "-D__device__="]
# A GPU faults on any misaligned access. Here one ends the process, with "Illegal instruction".
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
LIBRARIES = ["-nodefaultlibs", "-lm", "-lgcc", "-lc"]  # libstdc++ is slow to link


@functools.cache
def _load(kernel):
    """The kernel as a C function, and the shared memory that it asks for."""
    source = kernel.source(SOURCES | STAND_INS)
    source += f"""extern "C" int run(void** arguments, int blocks, int size, int shared, int n) {{
        return emulator::launch({kernel.name}, arguments, blocks, size, shared, n); }}"""
    directory = Path(tempfile.gettempdir(), f"sdm_ops_emulator_{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    library = directory / hashlib.sha256("".join([source, *FLAGS]).encode()).hexdigest()
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *FLAGS, "-xc++", "-", *LIBRARIES, "-o", partial]
        subprocess.run(command, input=source, text=True, check=True)
        partial.replace(library)
    return ctypes.CDLL(library).run, exported_shared_bytes(library.read_bytes())


def _encode_map(tiling, address):
    sizes, strides, rows, _ = tiling
    assert all(step % 16 == 0 for step in (address, *strides[1:])) and 0 < rows <= 256
    return struct.pack("8q", address, *sizes, *strides, rows).ljust(TENSOR_MAP_BYTES, b"\0")


class Emulator(Executor):
    def __init__(self, card=HOPPER):
        super().__init__(torch.device("cpu"), card)

    def launch(self, launch, tensors, addresses):
        kernel = launch.kernel
        if not isinstance(kernel, CudaKernel):
            arguments = {name: materialise(x, tensors) for name, x in launch.arguments.items()}
            with mended_interpreter():
                kernel.function.jitted[(launch.blocks,)](**arguments)
            return
        run, shared_bytes = _load(kernel)
        shared_bytes += launch.shared_bytes
        assert shared_bytes <= self.card.shared_bytes
        arguments = ArgumentBuffer(launch)
        arguments.fill(launch, addresses, _encode_map)
        pointers = ctypes.c_void_p(arguments.pointers)
        stuck = run(pointers, launch.blocks, kernel.threads, shared_bytes, kernel.cluster)
        assert not stuck, f"{kernel.name} has a barrier that some threads never reach"
