"""The block-sparse ops, which take a layout as its `index` and `sizes`.

functions.py has the functions that take a `BlockLayout`, and their docstrings.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.autograd import Formula
from ..runtime.call import Call
from ..runtime.op import op
from . import reference
from .device_index import plan_build_index
from .index import build_padded, padded_sizes
from .inputs import (
    SPARSE,
    check_capacity,
    check_index,
    check_mask,
    check_operands,
    check_scale,
    dense,
)
from .products import plan_dsd, plan_sdd
from .softmax import plan_softmax, plan_softmax_backward

_Gradients = tuple[Tensor | None, ...]


@op(title="BlockLayout")
def _blocksparse_index(call: Call, mask: Tensor, block: int, capacity: int) -> Tensor:
    """The index of a layout that has room for `capacity` blocks."""
    check_mask(call.check, mask, block, capacity)
    call.check_values(check_capacity, mask, capacity)
    sizes = padded_sizes(mask.shape, block, capacity)
    index = call.empty((sizes.length(),), torch.int32)
    call.run(build_padded, plan_build_index, index, mask, sizes)
    return index


def _save_operands(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
    left, right, index, ctx.sizes, *transpose = arguments
    ctx.save_for_backward(left, right, index)
    ctx.transpose = any(transpose)


def _sides(transpose: bool) -> tuple[str, str]:
    return ("columns", "rows") if transpose else ("rows", "columns")


def _empty(call: Call, dims: Sequence[str], like: Tensor) -> Tensor:
    return call.empty([call.check.sizes[dim] for dim in dims], like.dtype)


def _sdd_gradients(ctx: Any, dy: Tensor) -> _Gradients:
    a, b, index = ctx.saved_tensors
    needs_da, needs_db = ctx.needs_input_grad[:2]
    da = blocksparse_dsd(dy, b.mT, index, ctx.sizes) if needs_da else None
    db = blocksparse_dds(a.mT, dy, index, ctx.sizes) if needs_db else None
    return da, db


@op(gradients=Formula(_save_operands, _sdd_gradients))
def blocksparse_sdd(
    call: Call, a: Tensor, b: Tensor, index: Tensor, sizes: Sequence[int]
) -> Tensor:
    operands = {"a": (a, dense("rows", "dense")), "b": (b, dense("dense", "columns"))}
    layout = check_operands(call.check, index, sizes, **operands)
    call.check_values(check_index, layout)
    out = _empty(call, SPARSE, a)
    call.fill(reference.sdd, plan_sdd, out, a, b, layout)
    return out


def _dsd_gradients(ctx: Any, dy: Tensor) -> _Gradients:
    values, b, index = ctx.saved_tensors
    needs_d_values, needs_db = ctx.needs_input_grad[:2]
    left, right = (b, dy) if ctx.transpose else (dy, b)
    d_values = blocksparse_sdd(left, right.mT, index, ctx.sizes) if needs_d_values else None
    db = blocksparse_dsd(values, dy, index, ctx.sizes, not ctx.transpose) if needs_db else None
    return d_values, db


@op(gradients=Formula(_save_operands, _dsd_gradients))
def blocksparse_dsd(
    call: Call,
    values: Tensor,
    b: Tensor,
    index: Tensor,
    sizes: Sequence[int],
    transpose: bool = False,
) -> Tensor:
    down, across = _sides(transpose)
    operands = {"values": (values, SPARSE), "b": (b, dense(across, "dense"))}
    layout = check_operands(call.check, index, sizes, **operands)
    call.check_values(check_index, layout)
    out = _empty(call, dense(down, "dense"), b)
    call.fill(reference.dsd, plan_dsd, out, values, b, layout, transpose)
    return out


def _dds_gradients(ctx: Any, dy: Tensor) -> _Gradients:
    a, values, index = ctx.saved_tensors
    needs_da, needs_d_values = ctx.needs_input_grad[:2]
    left, right = (dy, a) if ctx.transpose else (a, dy)
    da = blocksparse_dds(dy, values, index, ctx.sizes, not ctx.transpose) if needs_da else None
    d_values = blocksparse_sdd(left.mT, right, index, ctx.sizes) if needs_d_values else None
    return da, d_values


@op(gradients=Formula(_save_operands, _dds_gradients))
def blocksparse_dds(
    call: Call,
    a: Tensor,
    values: Tensor,
    index: Tensor,
    sizes: Sequence[int],
    transpose: bool = False,
) -> Tensor:
    down, across = _sides(transpose)
    operands = {"a": (a, dense("dense", down)), "values": (values, SPARSE)}
    layout = check_operands(call.check, index, sizes, **operands)
    call.check_values(check_index, layout)
    out = _empty(call, dense("dense", across), a)
    # (a @ sparse).T is sparse.T @ a.T
    call.fill(reference.dsd, plan_dsd, out.mT, values, a.mT, layout, not transpose)
    return out


def _save_for_softmax(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
    _, index, *ctx.options = arguments
    ctx.save_for_backward(output, index)


def _softmax_gradients(ctx: Any, dy: Tensor) -> _Gradients:
    y, index = ctx.saved_tensors
    return (_blocksparse_softmax_backward(y, dy, index, *ctx.options),)


@op(gradients=Formula(_save_for_softmax, _softmax_gradients))
def blocksparse_softmax(
    call: Call,
    values: Tensor,
    index: Tensor,
    sizes: Sequence[int],
    scale: float = 1.0,
    causal: bool = False,
) -> Tensor:
    layout = check_operands(call.check, index, sizes, values=(values, SPARSE))
    check_scale(call.check, scale)
    call.check_values(check_index, layout)
    y = call.empty(values.shape, values.dtype)
    call.fill(reference.softmax, plan_softmax, y, values, layout, scale, causal)
    return y


@op(title="blocksparse_softmax's backward")
def _blocksparse_softmax_backward(
    call: Call,
    y: Tensor,
    dy: Tensor,
    index: Tensor,
    sizes: Sequence[int],
    scale: float,
    causal: bool,
) -> Tensor:
    layout = check_operands(call.check, index, sizes, y=(y, SPARSE), dy=(dy, SPARSE))
    call.check_values(check_index, layout)
    dx = call.empty(y.shape, y.dtype)
    call.fill(reference.softmax_backward, plan_softmax_backward, dx, y, dy, layout, scale, causal)
    return dx
