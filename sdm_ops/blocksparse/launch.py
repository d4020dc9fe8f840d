"""Launches the block-sparse kernels."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import cuda
from ..runtime.cuda import Launch, kernel, warps
from ..runtime.sizes import aligned_rows, alignment, ceil_div
from .index import SAMPLE, STRIP, Index
from .inputs import MAX_SIZE

_FIXED_BYTES = 35 * 1024  # of struct Shared, besides its stages


def _operand(x: Tensor) -> tuple[Tensor, bool]:
    """`x [Z, ., line, k]` as the kernel reads it, and whether it is then contiguous along K."""
    by_k = x.stride(-1) == 1 or x.stride(-2) != 1
    x = x if by_k else x.mT
    if x.shape[-1] % 8:
        x = F.pad(x, (0, -x.shape[-1] % 8))
    if x.dtype == torch.float32:
        terms = x.new_empty(3, *x.shape, dtype=torch.bfloat16)
        # The largest floats would round to infinity.
        rest = x - terms[0].copy_(x.clamp(-3.38e38, 3.38e38))
        terms[2].copy_(rest.sub_(terms[1].copy_(rest)))
    else:
        terms = aligned_rows(x if x.stride(-2) <= MAX_SIZE else x.contiguous())[None]
    return terms if by_k else terms.mT, by_k


def _matmul(out: Tensor, wide: Tensor, strip: Tensor, index: Index, transpose: bool | None) -> None:
    """`transpose` is None for sdd."""
    sampled, sizes, card, Z = transpose is None, index.sizes, cuda.card(out.device), len(out)
    strips = index.by_columns if transpose else index.by_rows
    tasks, slots = (index.samples, 0) if sampled else (strips.tasks, strips.slots)
    sides = (sizes.rows * sizes.block, sizes.columns * sizes.block)[:: -1 if transpose else 1]
    dense = wide.shape[-1 if sampled else -2]
    extent = SAMPLE if sampled else dense
    narrow, wide_rounds = (
        ceil_div(Z * len(tasks) * ceil_div(extent, n), card.sms) for n in (128, 256)
    )
    # A narrow tile takes 0.64 of the time of a wide one.
    slabs = 2 if card.is_hopper and wide_rounds < 0.64 * narrow else 1
    width, stage_bytes = ceil_div(extent, 128 * slabs), (128 * slabs + STRIP) * 128
    stages = (card.shared_bytes - _FIXED_BYTES) // stage_bytes
    shared_bytes, items = _FIXED_BYTES + stages * stage_bytes, Z * len(tasks) * width

    by_wide, parts = out.stride(-1) == 1, None
    if slots:
        shape = (STRIP, dense) if by_wide else (dense, STRIP)
        parts = out.new_empty(Z, slots, *shape, dtype=torch.float32)
        parts = parts if by_wide else parts.mT
    (wide, wide_by_k), (strip, strip_by_k) = _operand(wide), _operand(strip)
    taken = tasks.new_empty(1) if items > card.sms and not sampled else None
    built = functools.partial(
        kernel,
        "blocksparse/matmul.cu",
        Value=wide.dtype,
        Out=out.dtype,
        BLOCK=sizes.block,
        SAMPLED=sampled,
        SLABS=slabs,
        WGMMA=card.is_hopper,
        WIDE_BY_K=wide_by_k,
        STRIP_BY_K=strip_by_k,
        OUT_BY_WIDE=by_wide,
        ALIGNED=alignment(out if by_wide else out.mT) == 16,
        TERMS=len(wide),
        STAGES=stages,
        SHARED_BYTES=shared_bytes,
    )
    counts = (
        Z,
        sizes.H,
        *sides,
        dense,
        width,
        sizes.blocks,
        len(tasks),
        len(strips.entries),
        slots,
    )
    if taken is not None:
        built("clear")(Launch(1, 32, early=True), taken)
    built("matmul")(
        Launch(min(items, card.sms), 384, shared_bytes, early=True),
        *(out, parts, wide, strip, tasks, strips.entries, taken, counts),
    )
    if slots:
        joins = len(strips.joins)
        launch = Launch(Z * joins * STRIP * ceil_div(dense, 128), 128, early=True)
        built("join")(launch, out, parts, strips.joins, joins, counts)


def sample(out: Tensor, a: Tensor, b: Tensor, index: Index) -> None:
    _matmul(out, b, a, index, None)


def multiply(out: Tensor, values: Tensor, dense: Tensor, index: Index, transpose: bool) -> None:
    _matmul(out, dense.mT, values.mT if transpose else values, index, transpose)


def _by_lines(
    name: str, out: Tensor, *given: Tensor, index: Index, scale: float, causal: bool
) -> None:
    _, block, H, rows, _, blocks, *_ = index.sizes
    kernel("blocksparse/softmax.cu", name, Value=out.dtype, BLOCK=block)(
        warps(len(out) * H * rows * block),
        *(out, *map(aligned_rows, given), index.starts, index.places),
        *((len(out), H * rows, rows, blocks, causal), scale),
    )


softmax = functools.partial(_by_lines, "softmax")
softmax_backward = functools.partial(_by_lines, "softmax_backward")
