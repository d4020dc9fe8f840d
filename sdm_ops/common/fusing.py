"""Decides when a fused kernel may read a module's weights in place of calling the module."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..runtime.torch_internals import has_hooks

_Class = TypeVar("_Class", bound=type[nn.Module])

# The `forward` that each class was written with.
_FORWARDS: dict[type, Any] = {kind: kind.forward for kind in (nn.Linear, nn.RMSNorm)}


def fusable(kind: _Class) -> _Class:
    """Marks a class whose `forward` we know. Its subclasses are not marked."""
    _FORWARDS[kind] = kind.forward
    return kind


def is_untouched(module: nn.Module) -> bool:
    """Whether a call runs only the `forward` that we know: no hook, wrapper or replacement."""
    kind = type(module)
    is_known = kind in _FORWARDS and _FORWARDS[kind] is kind.forward
    return is_known and "forward" not in module.__dict__ and not has_hooks(module)


def _suits(parameter: Tensor | None, x: Tensor) -> bool:
    """A sharded or quantised parameter is of a subclass, and an offloaded one lies elsewhere."""
    if parameter is None or type(parameter) is not nn.Parameter:
        return False
    return parameter.dtype == x.dtype and parameter.device == x.device


def _layer_suits(layer: Any, x: Tensor) -> bool:
    if hasattr(layer, "weight_scale_inv"):  # an FP8 layer, which must be quantised already
        weight, scale = layer.operands()
        return scale is not None and type(weight) is nn.Parameter and weight.device == x.device
    return _suits(layer.weight, x) and (layer.bias is None or _suits(layer.bias, x))


def can_fuse(
    x: Tensor,
    layers: Sequence[nn.Module],
    kinds: Collection[type],
    norm: Any = None,
    residual: Tensor | None = None,
) -> bool:
    """Whether one op may compute `residual + layer(norm(x))` for layers of these exact classes."""
    if torch.is_grad_enabled() or x.is_meta:
        return False
    device_type = x.device.type
    if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) != x.dtype:
        return False
    if residual is not None and (residual.dtype != x.dtype or residual.device != x.device):
        return False
    if norm is not None:
        is_plain = type(norm) is nn.RMSNorm and is_untouched(norm) and norm.eps is not None
        if not (is_plain and _suits(norm.weight, x) and norm.weight.shape == x.shape[-1:]):
            return False
    return all(type(m) in kinds and is_untouched(m) and _layer_suits(m, x) for m in layers)


def mark_weights_constant(model: nn.Module) -> None:
    """Promises that no kernel writes a linear layer's weight while the model runs."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            vars(module)["_has_constant_weight"] = True


def has_constant_weight(layer: nn.Linear) -> bool:
    return getattr(layer, "_has_constant_weight", False)
