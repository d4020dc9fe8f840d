"""Decides when a fused kernel may read a module's weights in place of calling the module."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..runtime.dtypes import E4M3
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


def _suits(parameter: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """A sharded parameter is of a subclass, and an offloaded one lies elsewhere."""
    is_whole = type(parameter) is nn.Parameter
    return is_whole and parameter.dtype == dtype and parameter.device == device


def _layer_suits(layer: Any, dtype: torch.dtype, device: torch.device) -> bool:
    if hasattr(type(layer), "operands"):  # an FP8 layer, which must be quantised already
        return _suits(layer.operands()[0], E4M3, device)
    bias = layer.bias
    return _suits(layer.weight, dtype, device) and (bias is None or _suits(bias, dtype, device))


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
    dtype, device = x.dtype, x.device
    device_type = "cuda" if x.is_cuda else "cpu"  # `device.type` would cost a microsecond
    if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) != dtype:
        return False
    if residual is not None and (residual.dtype != dtype or residual.device != device):
        return False
    if norm is not None:
        if type(norm) is not nn.RMSNorm or not is_untouched(norm) or norm.eps is None:
            return False
        if not _suits(norm.weight, dtype, device) or norm.normalized_shape != x.shape[-1:]:
            return False
    for layer in layers:
        is_plain = type(layer) in kinds and is_untouched(layer)
        if not (is_plain and _layer_suits(layer, dtype, device)):
            return False
    return True


def mark_weights_constant(model: nn.Module) -> None:
    """Promises that no kernel writes a linear layer's weight while the model runs."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            vars(module)["_has_constant_weight"] = True


def has_constant_weight(layer: nn.Linear) -> bool:
    return getattr(layer, "_has_constant_weight", False)
