"""`use_fp8_linear`: swaps a model's linear layers for ours."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8Linear as StockFP8Linear
from transformers.quantizers.quantizers_utils import should_convert_module

from .. import stored
from ..gemm.inputs import ROW_MULTIPLE
from ..gemm.layer import FP8Linear, quantize_weight
from ..gemm.reference import dequantize
from ..runtime.dtypes import E4M3
from .fp8_format import from_stock_layer, record_format

_HOOKS = re.compile(r"_(forward|backward)\w*_hooks|_is_full_backward_hook")


def _fits(layer: Any) -> bool:
    """A layer with a `forward` of its own, as offloading gives it, may compute anything."""
    if type(layer) not in (nn.Linear, StockFP8Linear) or "forward" in vars(layer):
        return False
    return layer.in_features % ROW_MULTIPLE == layer.out_features % ROW_MULTIPLE == 0


def _is_kept_in_float32(model: nn.Module, name: str) -> bool:
    return not should_convert_module(name, getattr(model, "_keep_in_fp32_modules", None) or [])


def _in_adapters(model: nn.Module) -> set[nn.Module]:
    """The modules that peft has added, which train and are saved apart from the model."""
    return {
        module
        for layer in model.modules()
        for name in getattr(type(layer), "adapter_layer_names", ())
        if isinstance(adapters := getattr(layer, name, None), nn.Module)
        for module in adapters.modules()
    }


def _take_over_hooks(new: nn.Module, old: nn.Module) -> None:
    """The tables themselves move, so that a hook's handle can still remove it."""
    vars(new).update({name: x for name, x in vars(old).items() if _HOOKS.match(name)})


def _replacement(old: Any, trainable: bool, dtype: torch.dtype) -> FP8Linear:
    is_quantized = type(old) is StockFP8Linear and old.weight.dtype == E4M3
    if not trainable:
        weight, scale = from_stock_layer(old) if is_quantized else quantize_weight(old.weight)
        wide = dtype if is_quantized else old.weight.dtype
        return FP8Linear.from_quantized(weight, scale, old.bias).read_weight_as(wide)
    new = FP8Linear(old.in_features, old.out_features, device="meta")
    new.weight, new.bias = old.weight, old.bias
    if is_quantized:
        new.weight = nn.Parameter(dequantize(*from_stock_layer(old), torch.float32).to(dtype))
    return new


def use_fp8_linear(
    model: nn.Module, skip: Collection[str] = ("lm_head",), trainable: bool = False
) -> list[str]:
    """Swaps the model's linear layers for `FP8Linear`, in place.

    It leaves those whose sizes are not multiples of 16, those that the model keeps in float32,
    those whose `forward` was replaced, and adapters. Code that reads a swapped layer's `.weight`
    gets its values with their scales applied. The FP8 layers of an FP8 checkpoint keep their
    weights. `save_pretrained` then writes Hugging Face's FP8 format.

    Args:
        model: Any module.
        skip: More layers to leave, named in full or by their last parts.
        trainable: Keeps the weights wide and quantises them on each call, in place of once.

    Returns:
        The names of the layers that were swapped.
    """
    ends = tuple(f".{name}" for name in ([skip] if isinstance(skip, str) else skip))
    adapters = _in_adapters(model)
    modules = [(name, x) for name, x in model.named_modules() if x not in adapters]
    fitting = [name for name, x in modules if name and _fits(x) and not f".{name}".endswith(ends)]
    dtype, names = getattr(model, "dtype", torch.get_default_dtype()), []
    for name in fitting:
        old = model.get_submodule(name)
        if not _is_kept_in_float32(model, name):
            new = _replacement(old, trainable, dtype).train(old.training)
            _take_over_hooks(new, old)
            model.set_submodule(name, new)
            names.append(name)
        elif type(old) is nn.Linear:
            old.register_load_state_dict_pre_hook(stored.dequantize_on_load)
    if names and isinstance(model, PreTrainedModel):
        record_format(model)
    return names
