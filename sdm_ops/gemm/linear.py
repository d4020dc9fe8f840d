"""Plans the linear layers: each quantises its operands, and multiplies."""

import math
from typing import Any

from torch import Tensor

from ..common.few_rows import has_few_rows, plan_few_rows
from ..common.linear import Layers
from ..runtime.builder import PlanBuilder
from ..runtime.dtypes import E4M3
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec
from . import reference
from .dense import plan_product
from .inputs import BLOCK, WEIGHTS, Activation, Linear, Mode, Product, Quantized, Source
from .quantize import plan_quantize_both, quantized, quantized_source, scratch


def _rows(plan: PlanBuilder, x: TensorSpec) -> TensorSpec:
    return plan.reshape(x, math.prod(x.shape[:-1]), x.shape[-1])


def _flattened(plan: PlanBuilder, source: Source[TensorSpec]) -> Source[TensorSpec]:
    x, activation, second, third, eps = source
    return Source(
        _rows(plan, x),
        activation,
        second and _rows(plan, second),
        third and _rows(plan, third),
        eps,
    )


def _multiply(
    plan: PlanBuilder,
    y: TensorSpec,
    x: Quantized[TensorSpec],
    layer: Linear[TensorSpec],
    residual: TensorSpec | None = None,
) -> None:
    weight, scale, bias, offsets, max_sms, is_constant = layer
    b = Quantized(weight, scale) if scale else quantized(plan, weight, WEIGHTS)
    mode = Mode.OFFSETS if offsets else Mode.DENSE
    residual = residual and plan.unit_stride(_rows(plan, residual))
    product = Product(
        mode, *x, *b, offsets, bias,
        residual=residual, max_sms=max_sms, constant_weights=is_constant,
    )  # fmt: skip
    plan_product(plan, _rows(plan, y), product)


def plan_linear(
    plan: PlanBuilder,
    y: TensorSpec,
    source: Source[TensorSpec],
    layer: Linear[TensorSpec],
    residual: TensorSpec | None = None,
) -> None:
    _multiply(plan, y, quantized_source(plan, _flattened(plan, source)), layer, residual)


def _in_pytorch(y: Tensor, residual: Any, weight: Tensor, bias: Any, *source: Any) -> None:
    reference.fused_linear(y, Source(*source), Linear(weight, bias=bias), residual)


def plan_fused_linear(
    plan: PlanBuilder,
    y: TensorSpec,
    source: Source[TensorSpec],
    layer: Linear[TensorSpec],
    residual: TensorSpec | None,
) -> None:
    """A weight that is not e4m3 stays as it is."""
    if layer.scale:
        plan_linear(plan, y, source, layer, residual)
        return
    y, residual = _rows(plan, y), residual and _rows(plan, residual)
    x, activation, second, _, eps = source = _flattened(plan, source)
    norm = second if activation is Activation.RMS_NORM else None
    if has_few_rows(x) and (not second or (norm and norm.dtype == x.dtype)):
        layers = Layers([layer.weight], [layer.bias], norm, eps, residual, layer.is_constant)
        plan_few_rows(plan, y, x, layers)
    else:
        plan.call(_in_pytorch, y, residual, layer.weight, layer.bias, *source)


def _as_operand(data: TensorSpec, scale: TensorSpec) -> Quantized[TensorSpec]:
    """From the bytes and the flat scales that a forward returns."""
    K, length = data.shape
    return Quantized(data.bitcast(E4M3), scale.view(ceil_div(length, BLOCK), K).mT)


def plan_forward(
    plan: PlanBuilder,
    y: TensorSpec,
    kept: Quantized[TensorSpec],
    source: Source[TensorSpec],
    layer: Linear[TensorSpec],
) -> None:
    """`kept` gets the input's transpose."""
    source = _flattened(plan, source)
    by_rows = scratch(plan, source.x.shape)
    plan_quantize_both(plan, by_rows, _as_operand(*kept), source, layer.offsets)
    _multiply(plan, y, by_rows, layer)


def plan_backward(
    plan: PlanBuilder,
    dx: TensorSpec | None,
    d_weight: TensorSpec,
    dy: Source[TensorSpec],
    x: TensorSpec,
    x_scale: TensorSpec,
    layer: Linear[TensorSpec],
) -> None:
    """`x` and `x_scale` are what the forward kept."""
    dy, N = _flattened(plan, dy), layer.weight.shape[-2]
    kept = _as_operand(x, x_scale)
    by_rows = scratch(plan, (dy.x.shape[0], N)) if dx else None
    by_columns = scratch(plan, (N, kept.data.shape[1]))
    ends = plan_quantize_both(plan, by_rows, by_columns, dy, layer.offsets)
    if dx and by_rows:
        _multiply(plan, dx, by_rows, layer._replace(weight=layer.weight.mT))
    plan_product(
        plan, d_weight, Product(Mode.WGRAD, *by_columns, *kept, ends, max_sms=layer.max_sms)
    )


def plan_bias_gradient(plan: PlanBuilder, out: TensorSpec, dy: TensorSpec) -> None:
    plan.call(reference.bias_gradient, out, dy)
