"""Compiles, for one architecture and with no GPU, every kernel that a set of calls would launch.

Run as `python -m tests.compile_all 90 227`, with the KiB of shared memory for a block: Triton
cannot both compile and interpret in one process. Prints one JSON record for each kernel.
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
from sdm_ops.runtime import cuda, nvrtc

from .attention.oracle import make_batch
from .emulator import kernels_on_cpu
from .gemm.oracle import make_operand


def memory_calls():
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
        with mock.patch("torch.nn.functional.linear", cheap_linear), mock.patch("torch.addmm"):
            for cu_seqlens in (None, offsets):
                layer(x, cu_seqlens).sum().backward()
            layer.step(x, pool, rows)
            layer.step(x[:, :1], pool, rows)
            layer.step(x[:, :4], pool, rows, commit=rows)
        layer.reset_rows(pool, rows)


def cheap_linear(x, weight, bias):
    """Only shapes matter here, and a CPU is slow at 16-bit matmuls."""
    return x[..., :1] + bias


def attention_calls():
    """Decode, drafts, an e4m3 cache, and the widest heads."""
    for shape in (
        dict(heads=(32, 8), sizes=(128, 128), fp8=True),
        dict(heads=(32, 8), sizes=(128, 128), queries=[17], dtype=torch.float16),
        dict(heads=(128, 1), sizes=(576, 512), layout="latent"),
        dict(heads=(16, 1), sizes=(576, 512)),
    ):
        arguments, _ = make_batch([20], **shape)
        out, _ = sdm_ops.paged_attention(**arguments)
        if shape.get("fp8"):
            caches = arguments["k_cache"], arguments["v_cache"]
            sdm_ops.append_kv(*caches, out[:, :8], out[:, :8], arguments["seq_lens"])


def gemm_calls():
    """Each kind of product, with few rows and with many."""
    for M in (3, 600):
        a, b = make_operand(M, 256), make_operand(2, 2048, 256, block_rows=128)
        sdm_ops.fp8_gemm(*a, b[0][0], b[1][0])
    sdm_ops.fp8_gemm_grouped(*a, *b, offsets=torch.tensor([1, 2]))
    sdm_ops.fp8_gemm_grouped(*a, *b, row_groups=torch.zeros(600).int())
    sdm_ops.fp8_gemm_masked(*make_operand(2, 40, 256), *b, torch.tensor([1, 2]))
    sdm_ops.fp8_wgrad(torch.zeros(600, 32), *a, *make_operand(32, 256))
    x = torch.zeros(16, 16).bfloat16().requires_grad_()
    sdm_ops.fp8_linear(x, x).sum().backward()


def blocksparse_calls():
    """With a full row, and enough tiles to need a counter."""
    for block, dtype in ((16, torch.bfloat16), (128, torch.float32)):
        mask = torch.eye(2048 // block, dtype=torch.bool)[None].clone()
        mask[0, 0] = True
        layout, x = sdm_ops.BlockLayout(mask, block), torch.zeros(1, 1, 2048, 2048, dtype=dtype)
        values = sdm_ops.blocksparse_sdd(x, x, layout).requires_grad_()
        sdm_ops.blocksparse_dsd(values, x, layout)
    sdm_ops.blocksparse_softmax(values, layout).sum().backward()


def main(capability, shared_kib):
    records, card = {}, cuda.Card(capability, 100, shared_kib * 1024)
    compile_source = functools.cache(lambda source: nvrtc.compile_source(source, card.arch)[1])

    def submit(source, name, launch, arguments, device):
        log = (
            compile_source(source).split(f"entry function '{name}'")[1].split("Compiling entry")[0]
        )
        assert "Potential Performance Loss" not in compile_source(source), source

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
        kernels_on_cpu(submit, card),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_triton),
    ):
        memory_calls()
        attention_calls()
        blocksparse_calls()
        if capability >= 89:
            gemm_calls()
    for record in records.values():
        print(json.dumps(record))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
