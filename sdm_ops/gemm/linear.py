"""Plans the linear layers: each quantises its operands, and multiplies."""

import math

from ..runtime.builder import PlanBuilder
from ..runtime.spec import TensorSpec
from . import reference
from .dense import plan_product
from .inputs import ACTIVATIONS, WEIGHTS, Mode, Product, Quantized
from .quantize import quantized, quantized_with_transpose


def _rows(plan: PlanBuilder, x: TensorSpec) -> TensorSpec:
    return plan.reshape(x, math.prod(x.shape[:-1]), x.shape[-1])


def plan_linear(
    plan: PlanBuilder,
    y: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec,
    weight_scale: TensorSpec | None,
    bias: TensorSpec | None,
) -> None:
    """With a `weight_scale`, the weight is quantised already."""
    a = quantized(plan, _rows(plan, x), ACTIVATIONS)
    b = (
        quantized(plan, weight, WEIGHTS)
        if weight_scale is None
        else Quantized(weight, weight_scale)
    )
    plan_product(plan, _rows(plan, y), Product(Mode.DENSE, *a, *b, bias=bias))


def plan_linear_backward(
    plan: PlanBuilder,
    dx: TensorSpec | None,
    d_weight: TensorSpec,
    dy: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec,
) -> None:
    dy = _rows(plan, dy)
    if dx is None:
        dy_by_columns = quantized(plan, dy.mT, ACTIVATIONS)
    else:
        dy_by_rows, dy_by_columns = quantized_with_transpose(plan, dy, ACTIVATIONS)
        transposed_weight = quantized(plan, weight.mT, WEIGHTS)
        plan_product(plan, _rows(plan, dx), Product(Mode.DENSE, *dy_by_rows, *transposed_weight))
    x_by_columns = quantized(plan, _rows(plan, x).mT, ACTIVATIONS)
    plan_product(plan, d_weight, Product(Mode.WGRAD, *dy_by_columns, *x_by_columns))


def plan_bias_gradient(plan: PlanBuilder, out: TensorSpec, dy: TensorSpec) -> None:
    plan.call(reference.bias_gradient, out, dy)
