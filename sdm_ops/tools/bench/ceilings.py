"""Measures the most that this card can move and multiply."""

from typing import NamedTuple

import torch
import triton.language as tl

from ...runtime.builder import PlanBuilder
from ...runtime.dtypes import E4M3
from ...runtime.launch import GpuExecutor
from ...runtime.op import to_specs
from ...runtime.torch_internals import scaled_mm
from ...runtime.triton_kernel import triton_kernel
from .case import Workload, normal
from .timing import Call, in_graph

_READ_SIZE = 4096  # floats for each block


class Ceilings(NamedTuple):
    read_gb_per_s: float
    copy_gb_per_s: float  # bytes read plus bytes written
    bf16_tflops: float
    fp8_tflops: float | None

    def least_us(self, work: Workload) -> float:
        dtype, operations = work.operations
        bandwidth = self.read_gb_per_s if work.only_reads else self.copy_gb_per_s
        rate = self.fp8_tflops if dtype == E4M3 and self.fp8_tflops else self.bf16_tflops
        return max(work.least_bytes / bandwidth / 1e3, operations / rate / 1e6)

    def describe(self) -> str:
        moves = f"reads {self.read_gb_per_s:,.0f} GB/s, copies {self.copy_gb_per_s:,.0f} GB/s"
        fp8 = f" and {self.fp8_tflops:,.0f} in FP8" if self.fp8_tflops else ""
        return f"{moves}, multiplies {self.bf16_tflops:,.0f} TFLOP/s in bfloat16{fp8}"


@triton_kernel()
def read_only(source: tl.tensor, sums: tl.tensor, SIZE: tl.constexpr) -> None:
    block = tl.program_id(0)
    values = tl.load(source + block * SIZE + tl.arange(0, SIZE), eviction_policy="evict_first")
    tl.store(sums + block, tl.sum(values))


def _reader(source: torch.Tensor, sums: torch.Tensor) -> Call:
    """PyTorch has no kernel that only reads at full speed."""
    executor = GpuExecutor(torch.cuda.current_device())
    builder = PlanBuilder(executor.card, executor.device, 2)
    source_spec, sums_spec = to_specs([source, sums], [])
    blocks = len(source) // _READ_SIZE
    builder.launch(
        read_only(blocks, warps=4, stages=3, source=source_spec, sums=sums_spec, SIZE=_READ_SIZE)
    )
    plan = builder.finish(None)
    return lambda: executor.run(plan, [source, sums], [source.data_ptr(), sums.data_ptr()])


def measure_ceilings(sustained: bool = False) -> Ceilings:
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    read_us = in_graph([_reader(source, target)], sustained)
    copy_us = in_graph([lambda: torch.neg(source, out=target)], sustained)

    a, b = normal(2, 4096, 8192)
    tera = 2 * a.numel() * len(b) / 1e6
    bf16, fp8 = tera / in_graph([lambda: a @ b.T], sustained), None
    if torch.cuda.get_device_capability() >= (8, 9):
        one = source.new_ones(())
        operands = (a.to(E4M3), b.to(E4M3).T, one, one)
        fp8 = tera / in_graph([lambda: scaled_mm(*operands, out_dtype=a.dtype)], sustained)
    return Ceilings(source.nbytes / read_us / 1e3, 2 * source.nbytes / copy_us / 1e3, bf16, fp8)
