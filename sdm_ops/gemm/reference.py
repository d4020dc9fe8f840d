"""The FP8 ops in plain PyTorch: what CPU tensors run."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.dtypes import E4M3
from ..runtime.sizes import round_up
from .inputs import (
    ACTIVATIONS,
    BLOCK,
    ROW_MULTIPLE,
    WEIGHTS,
    Mode,
    Product,
    Quantized,
    ScaleRule,
    batched,
)

_E4M3_MAX = 448
_FLOAT_EXPONENT_BITS = 0x7F800000
_FLOAT_MANTISSA_BITS = 0x007FFFFF


def dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = data.shape[-2:]
    if scale.shape[-2] != rows:
        scale = scale.repeat_interleave(BLOCK, -2)[..., :rows, :]
    return data.to(dtype) * scale.repeat_interleave(BLOCK, -1)[..., :columns]


def quantize(data: Tensor, scale: Tensor, x: Tensor, rule: ScaleRule) -> None:
    """The rows of `data` may be longer than those of `x`, and then end in zeros."""
    x = torch.atleast_2d(x)
    rows, columns = x.shape[-2:]
    blocks = F.pad(x.float(), (0, -columns % BLOCK, 0, -rows % rule.block_rows))
    blocks = blocks.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, rule.block_rows))
    amax = blocks.abs().amax((-3, -1), keepdim=True)
    # A GPU divides by a plain number through its reciprocal, which rounds differently.
    scales = amax.clamp(min=rule.floor()) / amax.new_full((), _E4M3_MAX)
    if rule.pow2:
        bits = (scales.view(torch.int32) + _FLOAT_MANTISSA_BITS) & _FLOAT_EXPONENT_BITS
        scales = bits.view(torch.float32)
    scales = scales.where(amax.isfinite(), torch.nan)
    scale.copy_(scales.reshape(scale.shape))
    scaled = (blocks / scales).flatten(-2).flatten(-3, -2)
    data.copy_(scaled[..., :rows, : data.shape[-1]].reshape(data.shape))


def product(out: Tensor, x: Product[Tensor]) -> None:
    out, wide = batched(out), torch.promote_types(out.dtype, torch.float32)
    a = batched(dequantize(x.a, x.a_scale, wide))

    def weights(group: int) -> Tensor:
        return dequantize(batched(x.b)[group], batched(x.b_scale)[group], wide).T

    if not x.accumulate:
        out.zero_()
    grouping = [] if x.grouping is None else x.grouping.tolist()
    if x.mode is Mode.DENSE:
        out[0] = a[0] @ weights(0) + (0 if x.bias is None else x.bias)
    elif x.mode is Mode.WGRAD:
        b, ends = weights(0), [a.shape[-1]] if x.grouping is None else grouping
        for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
            out[group] += a[0, :, begin:end] @ b[begin:end]
    elif x.mode is Mode.MASKED:
        for group, count in enumerate(grouping):
            out[group, :count] = a[group, :count] @ weights(group)
    elif x.mode is Mode.OFFSETS:
        for group, (begin, end) in enumerate(itertools.pairwise([0, *grouping])):
            out[0, begin:end] = a[0, begin:end] @ weights(group)
    else:
        for group in {group for group in grouping if group >= 0}:
            rows = x.grouping == group
            out[0, rows] = (a[0, rows] @ weights(group)).to(out.dtype)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _quantized(x: Tensor, rule: ScaleRule) -> Quantized[Tensor]:
    data = x.new_empty(len(x), round_up(x.shape[1], ROW_MULTIPLE), dtype=E4M3)
    scale = x.new_empty(rule.scale_layout(x.shape)[0], dtype=torch.float32)
    if x.numel():
        quantize(data, scale, x, rule)
    return Quantized(data, scale)


def linear(
    y: Tensor, x: Tensor, weight: Tensor, weight_scale: Tensor | None, bias: Tensor | None
) -> None:
    """With a `weight_scale`, the weight is quantised already."""
    b = _quantized(weight, WEIGHTS) if weight_scale is None else Quantized(weight, weight_scale)
    product(_rows(y), Product(Mode.DENSE, *_quantized(_rows(x), ACTIVATIONS), *b, bias=bias))


def linear_backward(
    dx: Tensor | None, d_weight: Tensor, dy: Tensor, x: Tensor, weight: Tensor
) -> None:
    if dx is not None:
        linear(dx, dy, weight.T, None, None)
    a, b = _quantized(_rows(dy).T, ACTIVATIONS), _quantized(_rows(x).T, ACTIVATIONS)
    product(d_weight, Product(Mode.WGRAD, *a, *b))


def bias_gradient(out: Tensor, dy: Tensor) -> None:
    out.copy_(_rows(dy).sum(0, dtype=torch.promote_types(dy.dtype, out.dtype)))
