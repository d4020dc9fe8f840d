"""The differentiable FP8 ops, which quantise their own operands."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.autograd import Formula, no_gradient
from ..runtime.call import Call
from ..runtime.op import op
from . import inputs, reference
from .linear import plan_bias_gradient, plan_linear, plan_linear_backward


def _save_for_linear(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias = arguments
    ctx.save_for_backward(x if weight.requires_grad else None, weight)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _linear_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs_dx, needs_d_weight, needs_d_bias = ctx.needs_input_grad[:3]
    dx = d_weight = d_bias = None
    if needs_d_weight:
        dx, d_weight = _fp8_linear_backward(dy, x, weight, needs_dx)
    elif needs_dx:
        dx = fp8_linear(dy, weight.T)
    if needs_d_bias:
        d_bias = _fp8_linear_bias_gradient(dy, ctx.bias_dtype)
    return dx if needs_dx else None, d_weight, d_bias


@op(gradients=Formula(_save_for_linear, _linear_gradients))
def fp8_linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for training. It and both its gradients multiply in FP8.

    Activations get a scale for each 1 x 128 values, and the weight one for each 128 x 128.

    Args:
        x: `[..., K]`, bfloat16, float16 or float32. `K` is a multiple of 16.
        weight: `[N, K]`, of any of those dtypes. `N` is a multiple of 16.
        bias: `[N]`.

    Returns:
        `[..., N]` in `x`'s dtype, differentiable in all three.

    Raises:
        ValueError: For a wrong shape or device.
        TypeError: For a wrong dtype.

    Example:
        >>> weight = torch.ones(16, 32, requires_grad=True)
        >>> fp8_linear(torch.ones(4, 32), weight).sum().backward()
        >>> weight.grad.mean().round().item()
        4.0
    """
    inputs.check_linear(call.check, x, weight, bias)
    y = call.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
    call.fill(reference.linear, plan_linear, y, x, weight, None, bias)
    return y


@op(title="fp8_linear's backward")
def _fp8_linear_backward(
    call: Call, dy: Tensor, x: Tensor, weight: Tensor, with_dx: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `x`, empty unless asked for, and of `weight`."""
    dx = call.empty(x.shape if with_dx else (0,), x.dtype)
    d_weight = call.empty(weight.shape, weight.dtype)
    wanted_dx = dx if with_dx else None
    call.run(reference.linear_backward, plan_linear_backward, wanted_dx, d_weight, dy, x, weight)
    return dx, d_weight


@op(title="fp8_linear's backward")
def _fp8_linear_bias_gradient(call: Call, dy: Tensor, dtype: torch.dtype) -> Tensor:
    """An op, so that compiled code sums in the same order as eager code."""
    out = call.empty(dy.shape[-1:], dtype)
    call.fill(reference.bias_gradient, plan_bias_gradient, out, dy)
    return out


def _save_for_frozen(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
    _, weight, scale, bias = arguments
    ctx.save_for_backward(weight, scale)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _frozen_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """Square blocks serve the transposed weight as they are, so it is not quantised again."""
    weight, scale = ctx.saved_tensors
    needs_dx, needs_d_weight, needs_d_scale, needs_d_bias = ctx.needs_input_grad[:4]
    dx = _quantize_fp8_gemm(dy, weight.T, scale.T, None) if needs_dx else None
    d_weight = no_gradient(dy, "a quantised weight", weight) if needs_d_weight else None
    d_scale = no_gradient(dy, "a quantised weight", scale) if needs_d_scale else None
    d_bias = _fp8_linear_bias_gradient(dy, ctx.bias_dtype) if needs_d_bias else None
    return dx, d_weight, d_scale, d_bias


@op(
    gradients=Formula(_save_for_frozen, _frozen_gradients),
    title="FP8Linear",
    stands_for="fp8_linear",
)
def _quantize_fp8_gemm(
    call: Call, x: Tensor, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None
) -> Tensor:
    """`fp8_linear` on a weight that is quantised already: differentiable in `x` and `bias`."""
    inputs.check_linear(call.check, x, weight, bias, weight_scale_inv)
    y = call.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
    call.fill(reference.linear, plan_linear, y, x, weight, weight_scale_inv, bias)
    return y
