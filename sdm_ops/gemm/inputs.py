"""The arguments of the FP8 ops, and what makes them valid."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import E4M3, FLOATS, INDICES, Checker
from ..runtime.sizes import ceil_div

BLOCK = 128  # values that share a scale, along each side
MAX_SIZE, MAX_GROUPS = 2**30, 2**16


class Mode(enum.IntEnum):
    """As in schedule.cuh."""

    DENSE = 0
    OFFSETS = 1
    ROW_GROUPS = 2
    MASKED = 3
    OUTER = 4  # both operands have a scale for each row


class Product(NamedTuple):
    """Any of the products. `grouping` is the offsets, the rows' groups or the counts."""

    mode: Mode
    a: Tensor
    a_scale: Tensor
    b: Tensor
    b_scale: Tensor
    grouping: Tensor | None = None
    bias: Tensor | None = None
    accumulate: bool = False
    expected_rows: int = 0

    def batched(self) -> "Product":
        """With a first dimension, of groups or of one, on each operand and scale."""
        operands = (t if t.dim() == 3 else t[None] for t in self[1:5])
        return Product._make((self.mode, *operands, *self[5:]))


def grouped_mode(offsets: Tensor | None, row_groups: Tensor | None) -> tuple[Mode, Tensor | None]:
    if (offsets is None) == (row_groups is None):
        got = "neither" if offsets is None else "both"
        raise ValueError(f"fp8_gemm_grouped: expected offsets or row_groups, got {got}")
    return (Mode.ROW_GROUPS, row_groups) if offsets is None else (Mode.OFFSETS, offsets)


def index_name(mode: Mode) -> str:
    return {Mode.ROW_GROUPS: "row_groups", Mode.MASKED: "counts"}.get(mode, "offsets")


def _check_side(check: Checker, name: str, dim: str, size: int) -> None:
    if size % 16 or size > MAX_SIZE:
        expected = f"with {dim} a multiple of 16, up to {MAX_SIZE}"
        raise ValueError(check.error(name, expected, f"{dim}={size}"))


def check_product(op: str, x: Product) -> Checker:
    check = Checker(op, x.a.device)
    sizes = check.sizes
    a_groups = ["G"] if x.mode == Mode.MASKED else []
    b_groups = [] if x.mode in (Mode.DENSE, Mode.OUTER) else ["G"]
    check.tensor("a", x.a, [*a_groups, "M", "K"], [E4M3])
    check.tensor("b", x.b, [*b_groups, "N", "K"], [E4M3])
    check.within("M", sizes["M"], 0, MAX_SIZE)
    _check_side(check, "a", "K", sizes["K"])
    _check_side(check, "b", "N", sizes["N"])
    for dim in "NK":
        sizes[f"ceil({dim}/128)"] = ceil_div(sizes[dim], BLOCK)
    b_rows = "N" if x.mode == Mode.OUTER else "ceil(N/128)"
    check.tensor("a_scale", x.a_scale, [*a_groups, "M", "ceil(K/128)"], [torch.float32])
    check.tensor("b_scale", x.b_scale, [*b_groups, b_rows, "ceil(K/128)"], [torch.float32])
    if x.grouping is not None:
        check.tensor(
            index_name(x.mode), x.grouping, "M" if x.mode == Mode.ROW_GROUPS else "G", INDICES
        )
        check.within("G", sizes["G"], 0, MAX_GROUPS)
    if x.bias is not None:
        check.tensor("bias", x.bias, "N", FLOATS)
    check.within("expected_rows", x.expected_rows, 0, MAX_SIZE)
    return check


def check_wgrad(out: Tensor, x: Product) -> None:
    check = check_product("fp8_wgrad", x)
    check.tensor("out", out, "MN" if x.grouping is None else "GMN", [torch.float32])
    check.writable("out", out)
    check.aligned("out", out, 4)


def check_index(op: str, x: Product) -> None:
    """Raises for a bad index value. This reads the tensor."""
    if x.grouping is None:
        return
    check, index, (M, K) = Checker(op, x.a.device), x.grouping.long(), x.a.shape[-2:]
    falls = index.diff(prepend=index.new_zeros(1)) < 0
    if x.mode == Mode.OFFSETS:
        bad, expected = falls | (index > M), f"to rise from 0 to at most M={M}"
    elif x.mode == Mode.MASKED:
        bad, expected = (index < 0) | (index > M), f"from 0 to M={M}"
    elif x.mode == Mode.OUTER:
        bad = falls | (index > K) | ((index % BLOCK != 0) & (index != K))
        expected = f"to rise by multiples of 128, or to K={K}"
    else:
        leader = index[::BLOCK].repeat_interleave(BLOCK)[:M]
        bad = (index >= len(x.b)) | ((index >= 0) & (index != leader))
        expected = f"below G={len(x.b)}, in a run that starts on a multiple of 128"
    check.entries(index_name(x.mode), index, bad, expected)


def _check_rows(check: Checker, x: Tensor, rank: int) -> None:
    check.tensor("x", x, None, FLOATS)
    if x.dim() < rank:
        raise ValueError(check.error("x", f"with {rank} or more dimensions", list(x.shape)))
    _check_side(check, "x", "K", x.shape[-1])
    check.within("the rows of x", x.numel() // max(x.shape[-1], 1), 0, MAX_SIZE)


def check_quantize(x: Tensor, block_rows: int) -> None:
    check = Checker("fp8_quantize", x.device)
    if block_rows not in (1, BLOCK):
        raise ValueError(check.error("block_rows", "to be 1 or 128", block_rows))
    _check_rows(check, x, 1 if block_rows == 1 else 2)


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check = Checker("fp8_linear", x.device)
    _check_rows(check, x, 1)
    check.sizes["K"] = x.shape[-1]
    check.tensor("weight", weight, "NK", FLOATS)
    _check_side(check, "weight", "N", weight.shape[0])
    if bias is not None:
        check.tensor("bias", bias, "N", FLOATS)
