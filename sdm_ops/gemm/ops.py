"""The FP8 ops. docs/gemm.md is their reference."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.library import op
from ..runtime.sizes import ceil_div
from . import inputs, launch, reference
from .inputs import BLOCK, Mode, Product


def quantized_like(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    """The data's rows are padded with zeros to a multiple of 16."""
    *lead, K = x.shape
    data, steps = x.new_empty(*lead, ceil_div(K, 16) * 16, dtype=checks.E4M3), ceil_div(K, BLOCK)
    if block_rows == 1:  # a step reads the scales of neighbouring rows
        return data, x.new_empty(steps, *lead, dtype=torch.float32).movedim(0, -1)
    return data, x.new_empty(*lead[:-1], ceil_div(lead[-1], BLOCK), steps, dtype=torch.float32)


def _quantize(x: Tensor, block_rows: int = 1, pow2: bool = False) -> tuple[Tensor, Tensor]:
    data, scale = quantized_like(x, block_rows)
    if x.numel():
        one_matrix = x.dim() < 3 or (block_rows == 1 and x.stride(-1) == 1)
        shapes = [
            (1, -1, t.shape[-1]) if one_matrix else (-1, *t.shape[-2:]) for t in (data, scale, x)
        ]
        matrices = data.view(shapes[0]), scale.view(shapes[1]), x.reshape(shapes[2])
        (launch if checks.uses_kernels(x) else reference).quantize(*matrices, block_rows, pow2)
    return data, scale


def _multiply(name: str, out: Tensor, x: Product) -> Tensor:
    if checks.checks_values(out):
        inputs.check_index(name, x)
    if out.numel():
        path = launch if checks.uses_kernels(out) else reference
        path.product(out if out.dim() == 3 else out[None], x.batched())
    return out


def _quantize_outputs(x: Tensor, block_rows: int, pow2: bool) -> tuple[Tensor, Tensor]:
    inputs.check_quantize(x, block_rows)
    data, scale = quantized_like(x, block_rows)
    return data.new_empty(x.shape), scale


@op(_quantize_outputs)
def fp8_quantize(x: Tensor, block_rows: int = 1, pow2: bool = False) -> tuple[Tensor, Tensor]:
    """`(data, scale)` with `x ~ data * scale`, a scale for each `block_rows` x 128 values.

    `scale = max(amax, 1e-4) / 448`, rounded up to a power of two with `pow2`. No gradient.
    """
    inputs.check_quantize(x, block_rows)
    return _quantize(x, block_rows, pow2)


def _output(name: str, x: Product, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    check = inputs.check_product(name, x)
    check.dtype("out_dtype", dtype, checks.FLOATS, x.a)
    return x.a.new_empty(*x.a.shape[:-1], x.b.shape[-2], dtype=dtype)


def _run(name: str, x: Product, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return _multiply(name, _output(name, x, dtype), x)


@op(lambda *x: _output("fp8_gemm", Product(Mode.DENSE, *x[:4])._replace(bias=x[4]), x[5]))
def fp8_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`a [M, K] @ b [N, K].T + bias`, with a scale for each 1 x 128 of `a` and 128 x 128 of `b`."""
    return _run("fp8_gemm", Product(Mode.DENSE, a, a_scale, b, b_scale, bias=bias), out_dtype)


def _grouped(*x: Any) -> Product:
    mode, index = inputs.grouped_mode(*x[4:])
    return Product._make((mode, *x[:4], index, None, False, 0))


@op(lambda *x: _output("fp8_gemm_grouped", _grouped(*x)))
def fp8_gemm_grouped(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    offsets: Tensor | None = None,
    row_groups: Tensor | None = None,
) -> Tensor:
    """Multiplies each row of `a [M, K]` by its group's weights in `b [G, N, K]`.

    Give either `offsets [G]`, each group's end row, or `row_groups [M]`, each row's group, with
    runs that start on multiples of 128. Rows past the last offset, or of group -1, give zeros.
    """
    return _run("fp8_gemm_grouped", _grouped(a, a_scale, b, b_scale, offsets, row_groups))


@op(
    lambda *x: _output("fp8_gemm_masked", Product(Mode.MASKED, *x[:5])._replace(expected_rows=x[5]))
)
def fp8_gemm_masked(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, counts: Tensor, expected_rows: int = 0
) -> Tensor:
    """`a[g, :counts[g]] @ b[g].T` for each group. The result's other rows are unspecified.

    `expected_rows`, a typical count, steers the choice of tiles.
    """
    x = Product(Mode.MASKED, a, a_scale, b, b_scale, counts, expected_rows=expected_rows)
    return _run("fp8_gemm_masked", x)


@op(lambda out, *x: inputs.check_wgrad(out, Product(Mode.OUTER, *x)), mutates=["out"])
def fp8_wgrad(
    out: Tensor,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    offsets: Tensor | None = None,
) -> None:
    """`out += a [M, K] @ b [N, K].T` in float32, with a scale for each 1 x 128 of both.

    With `offsets [G]`, each group's end in K, group g is added to `out[g]`.
    """
    x = Product(Mode.OUTER, a, a_scale, b, b_scale, offsets, accumulate=True)
    inputs.check_wgrad(out, x)
    _multiply("fp8_wgrad", out, x)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _linear_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    inputs.check_linear(x, weight, bias)
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _linear_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _linear_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
    dx = d_weight = None
    if needs[1]:
        dx, d_weight = _fp8_linear_backward(dy, x, weight, needs[0])
    elif needs[0]:
        dx = fp8_linear(dy, weight.T)
    learns_bias = ctx.bias_dtype is not None and needs[2]
    d_bias = _fp8_linear_bias_gradient(dy, ctx.bias_dtype) if learns_bias else None
    return dx if needs[0] else None, d_weight, d_bias


@op(_linear_output, save=_linear_save, gradients=_linear_gradients)
def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in `x`'s dtype. It and both gradients quantise their operands."""
    y = _linear_output(x, weight, bias)
    product = Product(Mode.DENSE, *_quantize(_rows(x)), *_quantize(weight, BLOCK), bias=bias)
    _multiply("fp8_linear", _rows(y), product)
    return y


def _gradient_outputs(_: Tensor, x: Tensor, weight: Tensor, with_dx: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape if with_dx else 0), weight.new_empty(weight.shape)


@op(_gradient_outputs)
def _fp8_linear_backward(
    dy: Tensor, x: Tensor, weight: Tensor, with_dx: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `x`, empty unless asked for, and of `weight`."""
    (dx, d_weight), dy = _gradient_outputs(dy, x, weight, with_dx), _rows(dy)
    if with_dx and checks.uses_kernels(dy):
        by_rows, by_columns = quantized_like(dy, 1), quantized_like(dy.T, 1)
        launch.quantize_both(dy, *by_rows, *by_columns)
    else:
        by_rows, by_columns = _quantize(dy if with_dx else dy[:0]), _quantize(dy.T)
    if with_dx:
        _multiply(
            "fp8_linear", _rows(dx), Product(Mode.DENSE, *by_rows, *_quantize(weight.T, BLOCK))
        )
    _multiply("fp8_linear", d_weight, Product(Mode.OUTER, *by_columns, *_quantize(_rows(x).T)))
    return dx, d_weight


@op(lambda dy, dtype: dy.new_empty(dy.shape[-1], dtype=dtype))
def _fp8_linear_bias_gradient(dy: Tensor, dtype: torch.dtype) -> Tensor:
    """An op, so that compiled code sums in the same order as eager code."""
    return _rows(dy).sum(0, dtype=torch.promote_types(dy.dtype, dtype)).to(dtype)
