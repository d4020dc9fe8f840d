"""`use_fp8_linear`: swaps a model's linear layers for ours."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8Linear as StockFP8Linear
from transformers.quantizers.quantizers_utils import should_convert_module

from ...gemm.inputs import ROW_MULTIPLE
from ...gemm.layer import FP8Linear, quantize_weight
from ...gemm.reference import dequantize
from ...runtime.dtypes import E4M3
from .fp8_format import from_stock_layer, record_format
from .weight_readers import weight_is_read


def _fits(layer: Any) -> bool:
    if type(layer) not in (nn.Linear, StockFP8Linear):
        return False
    return layer.in_features % ROW_MULTIPLE == layer.out_features % ROW_MULTIPLE == 0


def _must_stay(model: nn.Module, name: str) -> bool:
    kept_in_float32 = getattr(model, "_keep_in_fp32_modules", None) or []
    return not should_convert_module(name, kept_in_float32) or weight_is_read(model, name)


def _dequantize_on_load(layer: nn.Linear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """0.1.0 swapped the layers that now stay, so its state dicts hold them in FP8."""
    weight, scale = f"{prefix}weight", f"{prefix}weight_scale_inv"
    if weight in state and scale in state:
        wide = dequantize(state[weight], state.pop(scale).float(), torch.float32)
        state[weight] = wide.to(layer.weight.dtype)


def _replacement(old: Any, trainable: bool, dtype: torch.dtype) -> FP8Linear:
    is_quantized = type(old) is StockFP8Linear and old.weight.dtype == E4M3
    if not trainable:
        weight, scale = from_stock_layer(old) if is_quantized else quantize_weight(old.weight)
        return FP8Linear.from_quantized(weight, scale, old.bias)
    new = FP8Linear(old.in_features, old.out_features, device="meta")
    new.weight, new.bias = old.weight, old.bias
    if is_quantized:
        new.weight = nn.Parameter(dequantize(*from_stock_layer(old), torch.float32).to(dtype))
    return new


def use_fp8_linear(
    model: nn.Module, skip: Collection[str] = ("lm_head",), trainable: bool = False
) -> list[str]:
    """Swaps the model's linear layers for `FP8Linear`, in place.

    It leaves those whose sizes are not multiples of 16, those that the model keeps in float32, and
    those whose `.weight` the model reads itself. The FP8 layers of an FP8 checkpoint keep their
    weights. `save_pretrained` then writes Hugging Face's FP8 format.

    Args:
        model: Any module.
        skip: More layers to leave, named in full or by their last parts.
        trainable: Keeps the weights wide and quantises them on each call, in place of once.

    Returns:
        The names of the layers that were swapped.
    """
    ends = tuple(f".{name}" for name in ([skip] if isinstance(skip, str) else skip))
    modules = model.named_modules()
    fitting = [name for name, x in modules if name and _fits(x) and not f".{name}".endswith(ends)]
    dtype, names = getattr(model, "dtype", torch.get_default_dtype()), []
    for name in fitting:
        old = model.get_submodule(name)
        if not _must_stay(model, name):
            model.set_submodule(name, _replacement(old, trainable, dtype).train(old.training))
            names.append(name)
        elif type(old) is nn.Linear:
            old.register_load_state_dict_pre_hook(_dequantize_on_load)
    if names and isinstance(model, PreTrainedModel):
        record_format(model)
    return names
