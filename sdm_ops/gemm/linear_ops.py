"""The differentiable FP8 ops, which quantise their own operands."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.autograd import Formula, no_gradient
from ..runtime.call import Call
from ..runtime.op import op
from ..runtime.sizes import ceil_div
from . import inputs, reference
from .inputs import BLOCK, Activation, Linear, Quantized, Source
from .linear import plan_backward, plan_bias_gradient, plan_forward, plan_fused_linear, plan_linear


def kept_by(output: Any) -> tuple[Any, ...]:
    """The input's transpose and its scales, which only a forward helper returns."""
    return output[1:] if isinstance(output, tuple) else (None, None)


def _save_for_linear(ctx: Any, arguments: tuple[Any, ...], output: Any) -> None:
    _, weight, bias = arguments[:3]
    ctx.save_for_backward(*kept_by(output), weight)
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.set_materialize_grads(False)


def _linear_gradients(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    x, x_scale, weight = ctx.saved_tensors
    needs_dx, _, needs_d_bias = ctx.needs_input_grad[:3]
    if dy is None:
        return ()
    dx = d_weight = d_bias = None
    if x is not None:
        dx, d_weight = _fp8_linear_backward(dy, x, weight, needs_dx, x_scale)
    elif needs_dx:
        dx = fp8_linear(dy, weight.T)
    if needs_d_bias:
        d_bias = _fp8_linear_bias_gradient(dy, ctx.bias_dtype)
    return dx if needs_dx else None, d_weight, d_bias


def _to_train_weight(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    return _fp8_linear_forward(x, weight, bias)[0] if weight.requires_grad else None


@op(gradients=Formula(_save_for_linear, _linear_gradients, _to_train_weight))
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
    call.fill(reference.linear, plan_linear, y, Source(x), Linear(weight, bias=bias))
    return y


def run_forward(
    call: Call, source: Source[Tensor], layer: Linear[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    *leading, K = source.x.shape
    y = call.empty((*leading, layer.weight.shape[-2]), source.x.dtype)
    length = layer.transposed_length(math.prod(leading))
    # Bytes, since `opcheck` cannot compare FP8 results. Flat scales, since torch.compile would
    # guard on whether a row has just one.
    data = call.empty((K, length), torch.uint8)
    scale = call.empty((ceil_div(length, BLOCK) * K,), torch.float32)
    call.run(reference.forward, plan_forward, y, Quantized(data, scale), source, layer)
    return y, data, scale


def run_backward(
    call: Call,
    dy: Source[Tensor],
    x: Tensor,
    x_scale: Tensor,
    layer: Linear[Tensor],
    with_dx: bool,
) -> tuple[Tensor, Tensor]:
    weight = layer.weight
    dx = call.empty((*dy.x.shape[:-1], weight.shape[-1]) if with_dx else (0,), dy.x.dtype)
    d_weight = call.empty(weight.shape, weight.dtype)
    wanted_dx = dx if with_dx else None
    call.run(reference.backward, plan_backward, wanted_dx, d_weight, dy, x, x_scale, layer)
    return dx, d_weight


@op(gradients=Formula(_save_for_linear, _linear_gradients), stands_for="fp8_linear")
def _fp8_linear_forward(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: int = 0,
    second: Tensor | None = None,
    third: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`fp8_linear`, and the quantised transpose of `x`, which the weight's gradient needs.

    The last three arguments are a `Source`'s. Only fusion.py gives them, once autograd is traced.
    """
    inputs.check_linear(call.check, x, weight, bias)
    source = Source(x, Activation(activation), second, third)
    return run_forward(call, source, Linear(weight, bias=bias))


@op(title="fp8_linear's backward")
def _fp8_linear_backward(
    call: Call,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    with_dx: bool,
    x_scale: Tensor,
    activation: int = 0,
    second: Tensor | None = None,
    third: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `x`, empty unless asked for, and of `weight`.

    `x` and `x_scale` are the quantised transpose that the forward kept.
    """
    source = Source(dy, Activation(activation), second, third)
    return run_backward(call, source, x, x_scale, Linear(weight), with_dx)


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
    call.fill(reference.linear, plan_linear, y, Source(x), Linear(weight, weight_scale_inv, bias))
    return y


@op()
def fused_linear(
    call: Call,
    x: Tensor,
    weight: Tensor,
    weight_scale_inv: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    up: Tensor | None = None,
    constant_weights: bool = False,
) -> Tensor:
    """A linear layer for serving, with what stands before and after it. It has no gradient.

    It is `residual + h @ weight.T + bias`. `h` is `x`, or its RMSNorm with `norm_weight`, or
    `silu(x) * up` with `up`. Its kernels start while the previous kernel ends (PDL).

    Args:
        x: `[..., K]`, bfloat16, float16 or float32.
        weight: `[N, K]`, in `x`'s dtype, or e4m3 with `N` and `K` multiples of 16. `h` is then
            quantised as it is computed. A 16-bit weight has a kernel for up to 16 tokens, and more
            go to PyTorch.
        weight_scale_inv: `[ceil(N / 128), ceil(K / 128)]`, float32, for an e4m3 weight.
        bias: `[N]`.
        residual: `[..., N]`, in `x`'s dtype.
        norm_weight: `[K]`, of any float dtype.
        eps: That of the norm.
        up: Like `x`, which is then the gate. It excludes `norm_weight`.
        constant_weights: A promise that `weight` is not written by the kernels just before this
            call, as in a server. For a few tokens it is then read while they run. No bit changes.

    Returns:
        `[..., N]` in `x`'s dtype.

    Raises:
        ValueError: For a wrong shape, device or `eps`.
        TypeError: For a wrong dtype.

    Example:
        >>> x, weight = torch.full((1, 16), 3.0), torch.ones(16, 16)
        >>> fused_linear(x, weight, residual=x, norm_weight=torch.ones(16))[0, 0].round().item()
        19.0
    """
    if up is not None and norm_weight is not None:
        raise call.check.error("up", "or norm_weight", "both")
    source = Source(x, eps=eps)
    if norm_weight is not None:
        source = Source(x, Activation.RMS_NORM, norm_weight, eps=eps)
    elif up is not None:
        source = Source(x, Activation.SWIGLU, up)
    layer = Linear(weight, weight_scale_inv, bias, is_constant=constant_weights)
    inputs.check_fused_linear(call.check, source, layer, residual)
    y = call.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
    call.fill(reference.fused_linear, plan_fused_linear, y, source, layer, residual)
    return y
