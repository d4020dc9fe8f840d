"""The block-sparse ops, which take a layout as its `index` and `sizes`.

layout.py has the functions that take a `BlockLayout`. docs/blocksparse.md is their reference.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..runtime import checks
from ..runtime.library import op
from . import inputs, launch, reference
from .index import Index


def _run(name: str, step: str, out: Tensor, *operands: Tensor, **given: Any) -> Tensor:
    flat = given.pop("index")
    index = Index.open(flat, given.pop("sizes"))
    if checks.checks_values(out):
        inputs.check_index(name, flat, index)
    if out.numel():
        path = launch if checks.uses_kernels(out) else reference
        getattr(path, step)(out, *operands, index=index, **given)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.sizes, ctx.transpose = inputs[3], any(inputs[4:])


def _sdd_output(a: Tensor, b: Tensor, index: Tensor, sizes: Sequence[int]) -> Tensor:
    dims = {"a": (a, ["rows", "dense"]), "b": (b, ["dense", "columns"])}
    n = inputs.check_operands("blocksparse_sdd", index, sizes, **dims)
    return a.new_empty(n["Z"], n["nnz"], n["block"], n["block"])


def _sdd_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, index), needs = ctx.saved_tensors, ctx.needs_input_grad
    da = blocksparse_dsd(dy, b.mT, index, ctx.sizes) if needs[0] else None
    db = blocksparse_dds(a.mT, dy, index, ctx.sizes) if needs[1] else None
    return da, db, None, None


@op(_sdd_output, save=_save, gradients=_sdd_gradients)
def blocksparse_sdd(a: Tensor, b: Tensor, index: Tensor, sizes: Sequence[int]) -> Tensor:
    out = _sdd_output(a, b, index, sizes)
    return _run("blocksparse_sdd", "sample", out, a, b.mT, index=index, sizes=sizes)


def _sides(transpose: bool) -> tuple[str, str]:
    return ("columns", "rows") if transpose else ("rows", "columns")


def _dsd_output(values: Tensor, b: Tensor, index: Tensor, sizes: Any, transpose: bool) -> Tensor:
    down, across = _sides(transpose)
    dims = {"values": (values, None), "b": (b, [across, "dense"])}
    n = inputs.check_operands("blocksparse_dsd", index, sizes, **dims)
    return b.new_empty(n["Z"], n["H"], n[down], n["dense"])


def _dsd_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (values, b, index), needs = ctx.saved_tensors, ctx.needs_input_grad
    left, right = (b, dy) if ctx.transpose else (dy, b)
    d_values = blocksparse_sdd(left, right.mT, index, ctx.sizes) if needs[0] else None
    db = blocksparse_dsd(values, dy, index, ctx.sizes, not ctx.transpose) if needs[1] else None
    return d_values, db, None, None, None


@op(_dsd_output, save=_save, gradients=_dsd_gradients)
def blocksparse_dsd(
    values: Tensor, b: Tensor, index: Tensor, sizes: Sequence[int], transpose: bool = False
) -> Tensor:
    out, layout = _dsd_output(values, b, index, sizes, transpose), {"index": index, "sizes": sizes}
    return _run("blocksparse_dsd", "multiply", out, values, b, **layout, transpose=transpose)


def _dds_output(a: Tensor, values: Tensor, index: Tensor, sizes: Any, transpose: bool) -> Tensor:
    down, across = _sides(transpose)
    dims = {"a": (a, ["dense", down]), "values": (values, None)}
    n = inputs.check_operands("blocksparse_dds", index, sizes, **dims)
    return a.new_empty(n["Z"], n["H"], n["dense"], n[across])


def _dds_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (a, values, index), needs = ctx.saved_tensors, ctx.needs_input_grad
    left, right = (dy, a) if ctx.transpose else (a, dy)
    da = blocksparse_dds(dy, values, index, ctx.sizes, not ctx.transpose) if needs[0] else None
    d_values = blocksparse_sdd(left.mT, right, index, ctx.sizes) if needs[1] else None
    return da, d_values, None, None, None


@op(_dds_output, save=_save, gradients=_dds_gradients)
def blocksparse_dds(
    a: Tensor, values: Tensor, index: Tensor, sizes: Sequence[int], transpose: bool = False
) -> Tensor:
    out, layout = _dds_output(a, values, index, sizes, transpose), {"index": index, "sizes": sizes}
    _run("blocksparse_dds", "multiply", out.mT, values, a.mT, **layout, transpose=not transpose)
    return out


def _softmax_output(values: Tensor, index: Tensor, sizes: Any, scale: float, _: bool) -> Tensor:
    inputs.check_operands("blocksparse_softmax", index, sizes, values=(values, None))
    if not -math.inf < scale < math.inf:
        raise ValueError(f"blocksparse_softmax: expected scale to be finite, got {scale}")
    return values.new_empty(values.shape)


def _softmax_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, inputs[1])
    ctx.options = inputs[2:]


def _softmax_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    y, index = ctx.saved_tensors
    return _blocksparse_softmax_backward(y, dy, index, *ctx.options), None, None, None, None


@op(_softmax_output, save=_softmax_save, gradients=_softmax_gradients)
def blocksparse_softmax(
    values: Tensor, index: Tensor, sizes: Sequence[int], scale: float = 1.0, causal: bool = False
) -> Tensor:
    out = _softmax_output(values, index, sizes, scale, causal)
    options = {"index": index, "sizes": sizes, "scale": scale, "causal": causal}
    return _run("blocksparse_softmax", "softmax", out, values, **options)


@op(lambda y, *_: y.new_empty(y.shape))
def _blocksparse_softmax_backward(
    y: Tensor, dy: Tensor, index: Tensor, sizes: Sequence[int], scale: float, causal: bool
) -> Tensor:
    options = {"index": index, "sizes": sizes, "scale": scale, "causal": causal}
    return _run("blocksparse_softmax", "softmax_backward", y.new_empty(y.shape), y, dy, **options)
