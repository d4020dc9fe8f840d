"""Compiles the kernels of some launches, and reads what they use."""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...runtime.cache import Binary
from ...runtime.cuda_kernel import CudaKernel
from ...runtime.device import Card
from ...runtime.plan import Kernel, Launch
from . import listings
from .listings import MatrixProduct


class KernelReport(NamedTuple):
    kernel: Kernel
    binary: Binary
    launches: int
    registers: int
    spilled_bytes: int  # a thread's stack, which lies in local memory
    shared_bytes: int
    warnings: list[str]

    @property
    def language(self) -> str:
        return "CUDA" if isinstance(self.kernel, CudaKernel) else "Triton"

    def find_products(self) -> list[MatrixProduct]:
        """Slow, since it disassembles."""
        if isinstance(self.kernel, CudaKernel):
            return listings.cuda_products(self.binary.cubin, self.kernel.name)
        return listings.triton_products(self.binary.listings["ttgir"], self.binary.listings["ptx"])


def _report(kernel: Kernel, card: Card, launch_shared_bytes: int, launches: int) -> KernelReport:
    if isinstance(kernel, CudaKernel):
        binary = kernel.compile(card, for_inspection=True)
        registers, stack, static = listings.ptxas_usage(binary.listings["log"], kernel.name)
    else:
        binary = kernel.compile(card)
        (registers, stack), static = listings.registers_and_stack(binary.cubin), 0
    shared_bytes = static + binary.shared_bytes + launch_shared_bytes
    warnings = re.findall(r"Potential Performance Loss.*", binary.listings.get("log", ""))
    return KernelReport(kernel, binary, launches, registers, stack, shared_bytes, warnings)


def reports(launches: Iterable[Launch], card: Card) -> list[KernelReport]:
    """For the distinct kernels, in order of first use."""
    counts = collections.Counter((launch.kernel, launch.shared_bytes) for launch in launches)
    return [_report(kernel, card, shared, count) for (kernel, shared), count in counts.items()]
