"""The FP8 ops in plain PyTorch: what CPU tensors run."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.linear import linear_into
from ..runtime.dtypes import E4M3
from ..runtime.sizes import ceil_div, round_up
from .inputs import (
    ACTIVATIONS,
    BLOCK,
    ROW_MULTIPLE,
    WEIGHTS,
    Activation,
    Linear,
    Mode,
    Product,
    Quantized,
    ScaleRule,
    Source,
    batched,
)
from .moe_inputs import Moe

_E4M3_MAX = 448
_FLOAT_EXPONENT_BITS = 0x7F800000
_FLOAT_MANTISSA_BITS = 0x007FFFFF


def dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = data.shape[-2:]
    if scale.shape[-2] != rows:
        scale = scale.repeat_interleave(BLOCK, -2)[..., :rows, :]
    return data.to(dtype) * scale.repeat_interleave(BLOCK, -1)[..., :columns]


def block_scales(amax: Tensor, rule: ScaleRule) -> Tensor:
    # A GPU divides by a plain number through its reciprocal, which rounds differently.
    scales = amax.clamp(min=rule.floor()) / amax.new_full((), _E4M3_MAX)
    if rule.pow2:
        bits = (scales.view(torch.int32) + _FLOAT_MANTISSA_BITS) & _FLOAT_EXPONENT_BITS
        scales = bits.view(torch.float32)
    return scales.where(amax.isfinite(), torch.nan)


def quantize(data: Tensor, scale: Tensor, x: Tensor, rule: ScaleRule) -> None:
    """The rows of `data` may be longer than those of `x`, and then end in zeros."""
    x = torch.atleast_2d(x)
    rows, columns = x.shape[-2:]
    blocks = F.pad(x.float(), (0, -columns % BLOCK, 0, -rows % rule.block_rows))
    blocks = blocks.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, rule.block_rows))
    scales = block_scales(blocks.abs().amax((-3, -1), keepdim=True), rule)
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
        out[0] = a[0] @ weights(0) + sum(t.to(wide) for t in (x.bias, x.residual) if t is not None)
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


def product_in_place(out: Tensor, x: Product[Tensor]) -> None:
    """Leaves the rows that a masked product does not write."""
    product(result := torch.empty_like(out), x)
    if x.mode is Mode.MASKED and x.grouping is not None:
        is_live = torch.arange(out.shape[1], device=out.device) < x.grouping[:, None]
        result = result.where(is_live[..., None], out)
    out.copy_(result)


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _quantized(x: Tensor, rule: ScaleRule = ACTIVATIONS) -> Quantized[Tensor]:
    data = x.new_empty(*x.shape[:-1], round_up(x.shape[-1], ROW_MULTIPLE), dtype=E4M3)
    scale = x.new_empty(rule.scale_layout(x.shape)[0], dtype=torch.float32)
    if x.numel():
        quantize(data, scale, x, rule)
    return Quantized(data, scale)


def activated(source: Source[Tensor]) -> Tensor:
    """As a matrix, in the dtype of `source.x`."""
    if source.second is None:
        return _rows(source.x)
    x, second, is_norm = source.x, source.second, source.activation is Activation.RMS_NORM
    if not (is_norm and second.dtype == x.dtype):  # which PyTorch widens within one kernel
        wide = torch.promote_types(x.dtype, torch.float32)
        x, second = x.to(wide), second.to(wide)
    if is_norm:
        result = F.rms_norm(x, x.shape[-1:], second.flatten(), source.eps)
    elif source.third is None:
        result = F.silu(x) * second
    elif source.activation is Activation.SCALED:
        result = x * source.third * second
    else:
        sigmoid = second.sigmoid()
        d_gate = x * source.third * sigmoid * (1 + second * (1 - sigmoid))
        result = torch.cat([d_gate, x * second * sigmoid], -1)
    return _rows(result.to(source.x.dtype))


def linear(
    y: Tensor, source: Source[Tensor], layer: Linear[Tensor], residual: Tensor | None = None
) -> None:
    weight, scale, bias, offsets, *_ = layer
    a = _quantized(activated(source))
    b = _quantized(weight, WEIGHTS) if scale is None else Quantized(weight, scale)
    mode = Mode.DENSE if offsets is None else Mode.OFFSETS
    residual = None if residual is None else _rows(residual)
    product(_rows(y), Product(mode, *a, *b, offsets, bias, residual=residual))


def fused_linear(
    y: Tensor, source: Source[Tensor], layer: Linear[Tensor], residual: Tensor | None
) -> None:
    if layer.scale is not None:
        linear(y, source, layer, residual)
        return
    addend = layer.bias
    if residual is not None:
        addend = _rows(residual) if addend is None else _rows(residual) + addend
    linear_into(_rows(y), activated(source), layer.weight, addend)


def _transposed(x: Tensor, layer: Linear[Tensor]) -> tuple[Quantized[Tensor], Tensor | None]:
    """With groups, each starts on a new block, and their ends there are returned too."""
    if layer.offsets is None:
        return _quantized(x.T), None
    aligned, ends = x.new_zeros(layer.transposed_length(len(x)), x.shape[1]), [0]
    for begin, end in itertools.pairwise([0, *layer.offsets.tolist()]):
        aligned[ends[-1] : ends[-1] + end - begin] = x[begin:end]
        ends.append(ends[-1] + round_up(end - begin, BLOCK))
    return _quantized(aligned.T), torch.tensor(ends[1:])


def _as_operand(data: Tensor, scale: Tensor) -> Quantized[Tensor]:
    K, length = data.shape
    return Quantized(data.view(E4M3), scale.view(ceil_div(length, BLOCK), K).T)


def forward(
    y: Tensor, kept: Quantized[Tensor], source: Source[Tensor], layer: Linear[Tensor]
) -> None:
    x = activated(source)
    linear(y, Source(x), layer)
    for out, result in zip(_as_operand(*kept), _transposed(x, layer)[0], strict=True):
        out.copy_(result)


def backward(
    dx: Tensor | None,
    d_weight: Tensor,
    source: Source[Tensor],
    x: Tensor,
    x_scale: Tensor,
    layer: Linear[Tensor],
) -> None:
    dy = activated(source)
    if dx is not None:
        linear(dx, Source(dy), layer._replace(weight=layer.weight.mT))
    kept = _as_operand(x, x_scale)
    by_columns, ends = _transposed(dy, layer)
    product(d_weight, Product(Mode.WGRAD, *by_columns, *kept, ends))


def moe(y: Tensor, given: Moe[Tensor]) -> None:
    wide = torch.promote_types(y.dtype, torch.float32)
    results = y.new_zeros(*given.ids.shape, y.shape[1])

    def multiply(x: Tensor, weights: Quantized[Tensor], expert: int) -> Tensor:
        weight = dequantize(weights.data[expert], weights.scale[expert], wide)
        return dequantize(*_quantized(x), wide) @ weight.T

    for expert in given.ids[given.ids >= 0].unique().tolist():
        token, choice = (given.ids == expert).nonzero(as_tuple=True)
        gate, up = multiply(given.x[token], given.gate_up, expert).chunk(2, -1)
        results[token, choice] = multiply(F.silu(gate) * up, given.down, expert).to(y.dtype)
    weights = given.weights.to(wide).where(given.ids >= 0, 0)
    y.copy_((weights[..., None] * results).sum(1))


def bias_gradient(out: Tensor, dy: Tensor) -> None:
    out.copy_(_rows(dy).sum(0, dtype=torch.promote_types(dy.dtype, out.dtype)))
