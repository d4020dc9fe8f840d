"""A pass for Inductor, which fuses each quantisation into a neighbouring kernel.

Our own quantisers take over an RMSNorm or a SwiGLU before an FP8 layer, and the product takes over
a residual after it. Their kernels chain by PDL, which Inductor's do not. After any other pointwise
op, quantising is decomposed, and Inductor fuses it. It all runs once autograd has been traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..runtime import torch_internals
from ..runtime.checks import is_known
from ..runtime.dtypes import E4M3
from ..runtime.inductor import fusion_is_on
from ..runtime.op import OPS
from . import reference
from .expressions import are_alike, find_rms_norm, find_swiglu, find_swiglu_backward, value_of
from .inputs import ACTIVATIONS, BLOCK, Activation, ScaleRule
from .layer import quantize_weight
from .ops import gemm_with_named_dtype

_MAX_FEW_ROWS = 256  # up to here, our quantiser costs less than the prefetch that it allows


def _arguments(node: Node) -> dict[str, Any]:
    """Those of a call of one of our ops, by name."""
    op = OPS[torch_internals.schema_of(node.target).name.removeprefix("sdm::")]
    return dict(zip(op.names, op.with_defaults(node.args), strict=True)) | node.kwargs


def _inductor_can_quantize(x: Node) -> bool:
    """In the kernel that computes `x`. It miscompiles a last block that has to be padded."""
    is_cast = x.target is torch.ops.prims.convert_element_type.default
    is_pointwise = is_cast or torch.Tag.pointwise in getattr(x.target, "tags", ())
    return is_pointwise and is_known(value_of(x).shape[-1] % BLOCK == 0)


def _decomposed_quantize(x: Tensor, rule: ScaleRule) -> tuple[Tensor, Tensor]:
    """With a scale for each row, which lie as the op's do."""
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = reference.block_scales(blocks.abs().amax(-1, keepdim=True), rule)
    data = (blocks / scales).to(E4M3).flatten(-2).contiguous()
    return data, scales[..., 0].movedim(-1, 0).contiguous().movedim(0, -1)


def _fuse_quantize(match: Any, node: Node) -> None:
    x, *options = _arguments(node).values()
    rule = ScaleRule(*options)
    if rule.block_rows == 1 and _inductor_can_quantize(x) and isinstance(rule.min_amax, float):
        torch_internals.replace_traced(match, lambda x: _decomposed_quantize(x, rule), [x])


def _quantized_weight(weight: Tensor, scale: Tensor | None) -> Any:
    return quantize_weight(weight) if scale is None else (weight, scale)


def _decomposed_linear(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Any) -> Any:
    operand = _quantized_weight(weight, scale)
    rows = _decomposed_quantize(x.reshape(-1, x.shape[-1]), ACTIVATIONS)
    y = gemm_with_named_dtype(*rows, *operand, bias, x.dtype)
    return y.view(*x.shape[:-1], weight.shape[0])


def _residual_of(node: Node) -> tuple[Node, Node] | None:
    """The sum that alone uses this result, and its other term, if that is ready by now."""
    if len(node.users) != 1:
        return None
    (total,) = node.users
    if total.target is not torch.ops.aten.add.Tensor or total.kwargs:
        return None
    other: Any = total.args[total.args[0] is node]
    if not (are_alike(other, node) and other < node):
        return None
    # The sum lies as its terms do, and the fused result as the product does.
    strides = zip(value_of(total).stride(), value_of(node).stride(), strict=True)
    return (total, other) if all(is_known(a == b) for a, b in strides) else None


def _fuse_serving(match: Any, node: Node) -> None:
    """For `fp8_linear` without a backward, and for a frozen layer."""
    given = _arguments(node)
    x, weight, scale, bias = map(given.get, ("x", "weight", "weight_scale_inv", "bias"))
    assert isinstance(x, Node)
    norm, swiglu = find_rms_norm(x), find_swiglu(x)
    has_few_rows = is_known(value_of(x).numel() <= _MAX_FEW_ROWS * value_of(x).shape[-1])
    if _inductor_can_quantize(x) and not (norm or swiglu or has_few_rows):
        torch_internals.replace_traced(match, _decomposed_linear, [x, weight, scale, bias])
        return
    total, residual = _residual_of(node) or (None, None)
    if not (norm or swiglu or total):
        return
    x, up = swiglu or (norm.x if norm else x, None)
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)

    def fused(
        x: Tensor, weight: Tensor, scale: Any, bias: Any, residual: Any, norm_weight: Any, up: Any
    ) -> Any:
        operand = _quantized_weight(weight, scale)
        return torch.ops.sdm.fused_linear(x, *operand, bias, residual, norm_weight, eps, up)

    if total:
        total.replace_all_uses_with(node)
        node.graph.erase_node(total)
    operands = [x, weight, scale, bias, residual, norm_weight, up]
    torch_internals.replace_traced(match, fused, operands)


def _training_source(x: Node) -> tuple[Node, Activation, Node, Node | None] | None:
    if swiglu := find_swiglu(x):
        return swiglu[0], Activation.SWIGLU, swiglu[1], None
    if gradient := find_swiglu_backward(x):
        return gradient[0], Activation.SWIGLU_BACKWARD, *gradient[1:]
    if norm := find_rms_norm(x):  # its backward keeps the factor of each row anyway
        return norm.x, Activation.SCALED, norm.weight, norm.inverse_rms
    return None


def _fuse_training(match: Any, node: Node, is_forward: bool) -> None:
    """The helpers' first argument is what they quantise, and their last three say how."""
    _, *others, activation, _, _ = _arguments(node).values()
    source = None if activation else _training_source(node.args[0])  # type: ignore[arg-type]
    if source and not (is_forward and source[1] is Activation.SWIGLU_BACKWARD):
        x, kind, second, third = source
        node.args, node.kwargs = (x, *others, int(kind), second, third), {}
        torch_internals.keep_traced_strides(node)


_REWRITES: dict[str, Callable[[Any, Node], None]] = {
    "fp8_quantize": _fuse_quantize,
    "fp8_linear": _fuse_serving,
    "_quantize_fp8_gemm": _fuse_serving,
    "_fp8_linear_forward": functools.partial(_fuse_training, is_forward=True),
    "_fp8_grouped_linear_forward": functools.partial(_fuse_training, is_forward=True),
    "_fp8_linear_backward": functools.partial(_fuse_training, is_forward=False),
    "_fp8_grouped_linear_backward": functools.partial(_fuse_training, is_forward=False),
}


def _if_on(rewrite: Callable[[Any, Node], None], match: Any, node: Node) -> None:
    if fusion_is_on():
        rewrite(match, node)


def register() -> None:
    for name, rewrite in _REWRITES.items():
        torch_internals.rewrite_in_inductor(OPS[name].overload, functools.partial(_if_on, rewrite))
