"""Reads a compiled kernel's matrix products from its SASS, or from Triton's GPU IR."""

import collections
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

from ...runtime.sources import SOURCES

REGISTERS, SHARED, TENSOR = "registers", "shared memory", "tensor memory"


class Operand(NamedTuple):
    place: str
    detail: str = ""


class MatrixProduct(NamedTuple):
    """D += A B."""

    instruction: str  # mma.sync, wgmma or tcgen05
    opcode: str
    A: Operand
    B: Operand
    D: Operand
    site: str = ""  # where it stands in the source, and what A and B are there
    loads: tuple[str, ...] = ()  # the reads of shared memory that fill its registers


def _run(tool: str, cubin: bytes, *options: str) -> str:
    """Triton ships the CUDA binary tools."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [getattr(triton.knobs.nvidia, tool).path, *options, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def registers_and_stack(cubin: bytes) -> tuple[int, int]:
    ((registers, stack),) = re.findall(
        r"REG:(\d+) STACK:(\d+)", _run("cuobjdump", cubin, "-res-usage")
    )
    return int(registers), int(stack)


def ptxas_usage(log: str, name: str) -> tuple[int, int, int]:
    """A kernel's registers, its stack's bytes and its static shared memory."""
    own = log.split(f"entry function '{name}'")[1].split("Compiling entry")[0]
    registers, stack, static = (
        int((re.findall(rf"(\d+) {unit}", own) or [0])[0])
        for unit in ("registers", "bytes stack frame", "bytes smem")
    )
    return registers, stack, static


@functools.cache
def _site(frames: str) -> str:
    """The inlined frame, if any, that stands under a comment which starts with "A is"."""
    for path, number in re.findall(r'"([^"]*\.cuh?)", line (\d+)', frames):
        # The compiler may put the working directory before a file's name.
        text = next((text for name, text in SOURCES.items() if f"/{path}".endswith(f"/{name}")), "")
        lines = text.splitlines()
        above = "".join(lines[int(number) - 2 : int(number) - 1]).strip()
        if above.startswith("// A is"):
            return f"{Path(path).name}:{number}. {above[3:]}"
    return ""


def cuda_products(cubin: bytes, name: str) -> list[MatrixProduct]:
    """One for each site and each form of instruction. The CUDA kernels do not use tcgen05."""
    listing = _run("nvdisasm", cubin, "--print-code", "--print-line-info-inline")
    listing = listing.split(f"\n.text.{name}:")[1].split("\n.text.")[0]
    sites: dict[MatrixProduct, set[str]] = collections.defaultdict(set)
    loads, held = collections.defaultdict(set), Operand(REGISTERS)
    for frames, code in re.findall(r"((?:\s*//## .*\n)+)((?:(?!\s*//## ).*\n)+)", listing):
        for opcode, operands in re.findall(r"\b(LDSM?\b\S*|[HQ]G?MMA\S*) (.*);", code):
            if opcode.startswith("LDS"):
                loads[_site(frames)].add(opcode)
            elif "GMMA" not in opcode:
                sites[MatrixProduct("mma.sync", opcode, held, held, held)].add(_site(frames))
            elif not operands.startswith("RZ"):  # a commit on its own is an empty product
                A, B = (Operand(SHARED, "transposed" * (f".tnsp{x}" in operands)) for x in "AB")
                A = A if operands.split(", ")[1].startswith("gdesc") else held
                sites[MatrixProduct("wgmma", opcode, A, B, held)].add(_site(frames))
    # ptxas gives some instructions the line of a neighbour, and so no site.
    products = [
        product._replace(site=site, loads=tuple(sorted(loads[site])) if site else ())
        for product, found in sites.items()
        for site in found - {""} or {""}
    ]
    # By line number, which may have more digits in one site than in another.
    return sorted(products, key=lambda x: re.sub(r"\d+", lambda digits: digits[0].zfill(6), x.site))


_TRITON_OPS = {
    "tt.dot": ("mma.sync", r"mma\.sync\S*"),
    "ttng.warp_group_dot": ("wgmma", r"wgmma\.mma_async\S*"),
    "ttng.tc_gen5_mma": ("tcgen05", r"tcgen05\.mma\S*"),
}


def triton_products(ir: str, ptx: str) -> list[MatrixProduct]:
    """One for each distinct set of operand types."""
    layouts = dict(re.findall(r"^(#\w+) = #tt\w*\.(.*)", ir, re.MULTILINE))

    def expand(text: str) -> str:
        return re.sub(r"#\w+\b(?!\.)", lambda alias: expand(layouts[alias[0]]), text)

    def operand(text: str) -> Operand:
        place = TENSOR if "tensor_memory" in text else SHARED if "#smem" in text else REGISTERS
        shape, layout = re.findall(r"<(\w+), (#\w+\.\w+<.*>(?=>)|#\w+)", text)[0]
        return Operand(place, f"{shape}, {expand(layout).replace('#ttg.', '')}")

    products = []
    for op, types in re.findall(r"([\w.]+) %.* : (.*) loc\(", ir):
        if op in _TRITON_OPS:
            instruction, pattern = _TRITON_OPS[op]
            operands = re.split(r" \* | -> |, (?=!ttg)", types)[:3]
            opcode = " ".join(sorted(set(re.findall(pattern, ptx))))
            products.append(
                MatrixProduct._make((instruction, opcode, *map(operand, operands), "", ()))
            )
    return list(dict.fromkeys(products))
