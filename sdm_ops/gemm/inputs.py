"""The arguments of the FP8 ops, and what makes them valid."""

import enum
import math
from typing import Generic, NamedTuple, cast

import torch
from torch import Tensor

from ..runtime.checks import Checker, is_known
from ..runtime.dtypes import E4M3, FLOATS, INDICES
from ..runtime.sizes import ceil_div, round_up
from ..runtime.spec import MAX_ALIGNMENT, TensorLike
from ..runtime.value_checks import check_entries

BLOCK = 128  # values that share a scale, along each side
ROW_MULTIPLE = 16  # TMA needs rows of whole 16 bytes
MAX_SIZE = 2**30
MAX_GROUPS = 2**16
LEAST_MIN_AMAX = 2.0**-117  # whose scale is still a normal float32
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Mode(enum.IntEnum):
    """The kinds of product, as in csrc/gemm/scheduler.cuh."""

    DENSE = 0
    OFFSETS = 1
    ROW_GROUPS = 2
    MASKED = 3
    WGRAD = 4  # both operands have a scale for each row
    EXPERTS = 5  # as OFFSETS, from our own sort: they are valid, and no later row is wanted

    def tiled_as(self) -> "Mode":
        """The mode whose tiles this one has."""
        return Mode.OFFSETS if self is Mode.EXPERTS else self


class Activation(enum.IntEnum):
    """What a quantiser computes as it reads. csrc/gemm/activation.cuh names the operands."""

    IDENTITY = 0
    RMS_NORM = 1
    SCALED = 2
    SWIGLU = 3
    SWIGLU_BACKWARD = 4


class Quantized(NamedTuple, Generic[TensorLike]):
    data: TensorLike  # [..., rows, K] e4m3
    scale: TensorLike  # [..., rows or ceil(rows / 128), ceil(K / 128)] float32


class Product(NamedTuple, Generic[TensorLike]):
    """Any of the products."""

    mode: Mode
    a: TensorLike
    a_scale: TensorLike
    b: TensorLike
    b_scale: TensorLike
    grouping: TensorLike | None = None  # the offsets, the rows' groups or the counts
    bias: TensorLike | None = None
    accumulate: bool = False
    expected_rows: int = 0
    residual: TensorLike | None = None
    max_sms: int = 0
    # With this, the result is SwiGLU of the product, in e4m3, and this gets its scales.
    gated_scale: TensorLike | None = None
    follows_gated: bool = False  # such a product of the same groups, so `grouping` is final
    constant_weights: bool = False  # as for `fused_linear`


class Source(NamedTuple, Generic[TensorLike]):
    """A linear layer's input or its result's gradient, as a function of what is stored."""

    x: TensorLike
    activation: Activation = Activation.IDENTITY
    second: TensorLike | None = None
    third: TensorLike | None = None
    eps: float = 0.0


class Linear(NamedTuple, Generic[TensorLike]):
    """A linear layer, or with `offsets` one for each group of rows."""

    weight: TensorLike
    scale: TensorLike | None = None  # if the weight is quantised already
    bias: TensorLike | None = None
    offsets: TensorLike | None = None
    max_sms: int = 0
    is_constant: bool = False  # no kernel that may still be running writes the weight

    def transposed_length(self, rows: int) -> int:
        """That of the rows of an input's transpose, where each group starts on a new block."""
        if self.offsets is None:
            return round_up(rows, ROW_MULTIPLE)
        return (rows // BLOCK + self.offsets.shape[0]) * BLOCK


class ScaleRule(NamedTuple):
    """How values are quantised."""

    block_rows: int = 1
    pow2: bool = False
    min_amax: float = LEAST_MIN_AMAX

    def floor(self) -> float:
        return max(self.min_amax, LEAST_MIN_AMAX)

    def scale_layout(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], list[int] | None]:
        """The shape of the scales for values of `shape`, and the order of its dimensions in memory.

        A k-block of a product reads the scales of neighbouring rows, so those are neighbours.
        """
        *rows, K = shape
        if self.block_rows == 1:
            return (*rows, ceil_div(K, BLOCK)), [len(rows), *range(len(rows))]
        return (*rows[:-1], ceil_div(rows[-1], BLOCK), ceil_div(K, BLOCK)), None


# How the linear layers quantise their operands. Gradients can be of any size, so no floor matters.
ACTIVATIONS = ScaleRule(block_rows=1)
WEIGHTS = ScaleRule(block_rows=BLOCK)


def batched(x: TensorLike) -> TensorLike:
    """With a first dimension, of groups or of one."""
    return x if x.dim() == 3 else cast(TensorLike, x[None])


def _grouping_name(mode: Mode) -> str:
    return {Mode.ROW_GROUPS: "row_groups", Mode.MASKED: "counts"}.get(mode, "offsets")


def check_side(check: Checker, name: str, dim: str, size: int) -> None:
    if is_known((size % ROW_MULTIPLE != 0) | (size > MAX_SIZE)):
        expected = f"with {dim} a multiple of {ROW_MULTIPLE}, up to {MAX_SIZE}"
        raise check.error(name, expected, f"{dim}={size}")


def check_max_sms(check: Checker, max_sms: int) -> None:
    check.within("max_sms", max_sms, 0, MAX_SIZE)


def choose_grouping(
    check: Checker, offsets: Tensor | None, row_groups: Tensor | None
) -> tuple[Mode, Tensor | None]:
    if (offsets is None) == (row_groups is None):
        raise check.error("offsets", "or row_groups", "neither" if offsets is None else "both")
    return (Mode.ROW_GROUPS, row_groups) if offsets is None else (Mode.OFFSETS, offsets)


def name_block_counts(check: Checker) -> None:
    check.sizes["ceil(N/128)"] = ceil_div(check.sizes["N"], BLOCK)
    check.sizes["ceil(K/128)"] = ceil_div(check.sizes["K"], BLOCK)


def check_product(check: Checker, x: Product[Tensor]) -> None:
    a_groups = ("G",) if x.mode is Mode.MASKED else ()
    b_groups = () if x.mode in (Mode.DENSE, Mode.WGRAD) else ("G",)
    check.tensor("a", x.a, (*a_groups, "M", "K"), (E4M3,))
    check.tensor("b", x.b, (*b_groups, "N", "K"), (E4M3,))
    check.within("M", check.sizes["M"], 0, MAX_SIZE)
    check_side(check, "a", "K", check.sizes["K"])
    check_side(check, "b", "N", check.sizes["N"])

    name_block_counts(check)
    b_rows = "N" if x.mode is Mode.WGRAD else "ceil(N/128)"
    check.tensor("a_scale", x.a_scale, (*a_groups, "M", "ceil(K/128)"), (torch.float32,))
    check.tensor("b_scale", x.b_scale, (*b_groups, b_rows, "ceil(K/128)"), (torch.float32,))
    if x.grouping is not None:
        dims = "M" if x.mode is Mode.ROW_GROUPS else "G"
        check.tensor(_grouping_name(x.mode), x.grouping, dims, INDICES)
        check.within("G", check.sizes["G"], 0, MAX_GROUPS)
    if x.bias is not None:
        check.tensor("bias", x.bias, "N", FLOATS)
    check.within("expected_rows", x.expected_rows, 0, MAX_SIZE)
    check_max_sms(check, x.max_sms)


def check_out(check: Checker, out: Tensor, x: Product[Tensor]) -> None:
    check.tensor("out", out, "GMN" if x.mode is Mode.MASKED else "MN", FLOATS)
    check.writable("out", out)
    check.aligned("out", out, MAX_ALIGNMENT // out.itemsize)


def check_wgrad(check: Checker, out: Tensor, x: Product[Tensor]) -> None:
    check_product(check, x)
    check.tensor("out", out, "MN" if x.grouping is None else "GMN", (torch.float32,))
    check.writable("out", out)
    check.aligned("out", out, 4)


def check_group_ends(op: str, offsets: Tensor, rows: Tensor) -> None:
    bad = (offsets.diff(prepend=offsets.new_zeros(1)) < 0) | (offsets > len(rows))
    check_entries(op, "offsets", offsets, bad, f"to rise from 0 to at most M={len(rows)}")


def check_grouping(op: str, x: Product[Tensor]) -> None:
    """Raises for a bad index value."""
    if x.grouping is None:
        return
    index = x.grouping.long()
    M, K = x.a.shape[-2:]
    if x.mode is Mode.OFFSETS:
        check_group_ends(op, index, x.a)
        return
    if x.mode is Mode.MASKED:
        bad = (index < 0) | (index > M)
        expected = f"from 0 to M={M}"
    elif x.mode is Mode.WGRAD:
        falls = index.diff(prepend=index.new_zeros(1)) < 0
        bad = falls | (index > K) | ((index % BLOCK != 0) & (index != K))
        expected = f"to rise by multiples of 128, or to K={K}"
    else:
        first_of_tile = index[::BLOCK].repeat_interleave(BLOCK)[:M]
        bad = (index >= len(x.b)) | ((index >= 0) & (index != first_of_tile))
        expected = f"below G={len(x.b)}, in a run that starts on a multiple of 128"
    check_entries(op, _grouping_name(x.mode), index, bad, expected)


def _check_activations(check: Checker, x: Tensor, least_rank: int) -> None:
    check.tensor("x", x, None, FLOATS)
    if x.dim() < least_rank:
        raise check.error("x", f"with {least_rank} or more dimensions", list(x.shape))
    check_side(check, "x", "K", x.shape[-1])
    check.within("the rows of x", math.prod(x.shape[:-1]), 0, MAX_SIZE)
    check.sizes["K"] = x.shape[-1]


def check_quantize(check: Checker, x: Tensor, rule: ScaleRule) -> None:
    if rule.block_rows not in (1, BLOCK):
        raise check.error("block_rows", "to be 1 or 128", rule.block_rows)
    if not 0 <= rule.min_amax <= _FLOAT32_MAX:
        raise check.error("min_amax", "to be a finite float32, at least 0", rule.min_amax)
    _check_activations(check, x, 1 if rule.block_rows == 1 else 2)


def check_linear(
    check: Checker, x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None = None
) -> None:
    """With a `scale`, the weight is quantised already."""
    _check_activations(check, x, 1)
    check.tensor("weight", weight, "NK", FLOATS if scale is None else (E4M3,))
    check_side(check, "weight", "N", weight.shape[0])
    if scale is not None:
        name_block_counts(check)
        check.tensor("weight_scale_inv", scale, ("ceil(N/128)", "ceil(K/128)"), (torch.float32,))
    if bias is not None:
        check.tensor("bias", bias, "N", FLOATS)


def check_grouped_linear(check: Checker, x: Tensor, layer: Linear[Tensor]) -> None:
    assert layer.offsets is not None
    check.tensor("x", x, "MK", FLOATS)
    check.tensor("weight", layer.weight, "GNK", FLOATS)
    check.tensor("offsets", layer.offsets, "G", INDICES)
    check_side(check, "x", "K", check.sizes["K"])
    check_side(check, "weight", "N", check.sizes["N"])
    check.within("M", check.sizes["M"], 0, MAX_SIZE)
    check.within("G", check.sizes["G"], 1, MAX_GROUPS)
    check_max_sms(check, layer.max_sms)


def check_fused_linear(
    check: Checker, source: Source[Tensor], layer: Linear[Tensor], residual: Tensor | None
) -> None:
    x, (weight, scale, bias, *_) = source.x, layer
    if scale is None:
        check.tensor("x", x, None, FLOATS)
        if not x.dim():
            raise check.error("x", "with 1 or more dimensions", [])
        check.sizes["K"] = x.shape[-1]
        check.tensor("weight", weight, "NK", (x.dtype,))
        if bias is not None:
            check.tensor("bias", bias, "N", (x.dtype,))
    else:
        check_linear(check, x, weight, bias, scale)

    leading = [f"x.shape[{dim}]" for dim in range(x.dim() - 1)]
    check.sizes |= dict(zip(leading, x.shape, strict=False))
    if residual is not None:
        check.tensor("residual", residual, (*leading, "N"), (x.dtype,))
    if source.second is not None and source.activation is Activation.SWIGLU:
        check.tensor("up", source.second, (*leading, "K"), (x.dtype,))
    elif source.second is not None:
        check.tensor("norm_weight", source.second, "K", FLOATS)
    if not 0 <= source.eps <= _FLOAT32_MAX:
        raise check.error("eps", "to be a finite float32, at least 0", source.eps)
