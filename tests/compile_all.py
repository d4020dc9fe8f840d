"""Compiles, for one architecture and with no GPU, every kernel that a set of calls would launch.

Run as `python -m tests.compile_all 90`: Triton cannot both compile and interpret in one process.
Prints one JSON record for each kernel.
"""

import functools
import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import sdm_ops
from sdm_ops.runtime import nvrtc

from .emulator import kernels_on_cpu


def calls():
    """The flagship's sizes in bfloat16, and then the widest float32 and float16 variants."""
    for dtype, W, D in (
        (torch.bfloat16, 64, 1024),
        (torch.float32, 256, 128),
        (torch.float16, 8, 35),
    ):
        side, T = 256 if W > 8 else 32, 2100
        layer = sdm_ops.SparseDeltaMemory(
            sdm_ops.MemoryConfig(D, 1, side**2, W, W, backprop_on_memory=False)
        )
        layer, x = layer.to(dtype), torch.zeros(1, T, D, dtype=dtype)
        pool, rows, offsets = layer.new_pool(1), torch.tensor([0]), torch.tensor([0, T])
        with mock.patch("torch.nn.functional.linear", cheap_linear):
            for cu_seqlens in (None, offsets):
                layer(x, cu_seqlens).sum().backward()
            layer.step(x, pool, rows)
            layer.step(x[:, :1], pool, rows)
            layer.step(x[:, :4], pool, rows, commit=rows)
        layer.reset_rows(pool, rows)


def cheap_linear(x, weight, bias):
    """Only shapes matter here, and a CPU is slow at 16-bit matmuls."""
    return x[..., :1] + bias


def main(capability):
    records = {}
    compile_source = functools.cache(
        lambda source: nvrtc.compile_source(source, f"sm_{capability}")[1]
    )

    def submit(source, name, launch, arguments, device):
        log = (
            compile_source(source).split(f"entry function '{name}'")[1].split("Compiling entry")[0]
        )

        def number(unit):
            return int((re.findall(rf"(\d+) {unit}", log) or [0])[0])

        records[source, name, launch.shared_bytes] = {
            "name": name,
            "macros": " ".join(re.findall(r"#define \w+ (\w+)\n", source)),
            "registers": number("registers"),
            "spilled": number("bytes spill stores"),
            "stack": number("bytes stack frame"),
            "shared": number("bytes smem") + launch.shared_bytes,
        }

    def compile_triton(self, *arguments, grid, warmup, run=JITFunction.run, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        matrix = re.findall(r"wgmma|tcgen05\.mma|mma\.sync", kernel.asm["ptx"])
        records[kernel.hash] = {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "matrix": sorted(set(matrix)),
        }

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        kernels_on_cpu(submit),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_triton),
    ):
        calls()
    for record in records.values():
        print(json.dumps(record))


if __name__ == "__main__":
    main(int(sys.argv[1]))
