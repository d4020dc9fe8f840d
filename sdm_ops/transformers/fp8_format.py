"""Hugging Face's format for block-scaled FP8 checkpoints, from and to frozen `FP8Linear` layers."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import FineGrainedFP8Config
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ..gemm.inputs import BLOCK
from ..gemm.layer import FP8Linear, quantize_weight
from ..gemm.reference import dequantize
from ..runtime.dtypes import E4M3

_OUR_BLOCK = (BLOCK, BLOCK)


def _regrid(scale: Tensor, shape: Sequence[int], old: Sequence[int], new: Sequence[int]) -> Tensor:
    """For each block of `new` values, the scale of its first."""
    rows, columns = (
        torch.arange(0, size, step, device=scale.device) // of_old
        for size, step, of_old in zip(shape, new, old, strict=True)
    )
    return scale[rows][:, columns]


def from_stock_layer(layer: Any) -> tuple[Tensor, Tensor]:
    """The weight and scales of transformers' FP8 layer, unchanged if they fit blocks of 128."""
    weight, shape = layer.weight.detach(), layer.weight.shape
    scale, block = torch.atleast_2d(layer.weight_scale_inv.detach().float()), layer.block_size
    block = block or shape
    ours = _regrid(scale, shape, block, _OUR_BLOCK)
    common = [math.gcd(size, BLOCK) for size in block]
    if torch.equal(_regrid(ours, shape, _OUR_BLOCK, common), _regrid(scale, shape, block, common)):
        return weight, ours
    return quantize_weight(weight.float() * _regrid(scale, shape, block, (1, 1)))


def _frozen_layers(model: nn.Module) -> dict[str, Any]:
    layers = model.named_modules(remove_duplicate=False)
    return {n: x for n, x in layers if isinstance(x, FP8Linear) and x.weight_scale_inv is not None}


def _renamed(key: str, transforms: Sequence[Any]) -> str | None:
    """None if the tensor itself is changed."""
    for transform in transforms:
        key, matched = transform.rename_source_key(key)
        if matched and isinstance(transform, WeightConverter):
            return None
    return key


def _on_saving(model: Any) -> list[Any]:
    on_loading = get_model_conversion_mapping(model, add_legacy=False)
    return [transform.reverse_transform() for transform in reversed(on_loading)]


def _stored_in_fp8(model: Any) -> dict[str, Any]:
    """The frozen layers whose scales come back from this type of checkpoint.

    Some types fuse, split or permute a weight, or rename it without its scales. Such a weight is
    stored dequantised. So is a head that was tied, which loading compares with the embedding.
    """
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    tied_head = model.get_output_embeddings() if is_tied else None
    on_loading = get_model_conversion_mapping(model, add_legacy=False)
    on_saving = _on_saving(model)

    def survives(name: str) -> bool:
        weight, scale = (_renamed(f"{name}.weight{end}", on_saving) for end in ("", "_scale_inv"))
        if weight is None or scale != f"{weight}_scale_inv":
            return False
        return _renamed(scale, on_loading) == f"{_renamed(weight, on_loading)}_scale_inv"

    layers = _frozen_layers(model).items()
    return {name: layer for name, layer in layers if layer is not tied_head and survives(name)}


def _holds_fp8(module: nn.Module) -> bool:
    return any(parameter.dtype == E4M3 for parameter in module.parameters(recurse=False))


def _stored_block(layers: Sequence[Any]) -> tuple[int, int]:
    """Without a GPU, transformers takes a block's size from the number of scales.

    That is wrong where the last of several blocks is cut short. So the scales of such a model are
    stored again for each of the smaller blocks that divide its weights evenly.
    """
    side = math.gcd(BLOCK, *(n for layer in layers for n in layer.weight.shape if n > BLOCK))
    if side < BLOCK:
        side = math.gcd(side, *(n for layer in layers for n in layer.weight.shape if n > side))
    return side, side


def _pattern_for(name: str, in_fp8: Collection[str], on_loading: Sequence[Any]) -> str:
    """The plainest entry of `modules_to_not_convert` that means this module, and none in FP8.

    Loading renames an entry as it would a key, and reads it as a pattern for a name's start or end.
    """
    for entry in (name, f"{name}$"):
        pattern = entry
        for transform in on_loading:
            pattern, _ = transform.rename_source_key(pattern)
        spares_others = all(should_convert_module(other, [pattern]) for other in in_fp8)
        if spares_others and not should_convert_module(name, [pattern]):
            return entry
    return f"{re.escape(name)}$"  # which no renaming of a dotted path matches


def _describe(model: Any) -> FineGrainedFP8Config | None:
    modules, stored = dict(model.named_modules()), _stored_in_fp8(model)
    if any(_holds_fp8(x) and not isinstance(x, FP8Linear) for x in modules.values()):
        return model.hf_quantizer.quantization_config  # transformers' own layers fix the format
    if not _frozen_layers(model):
        return None
    on_loading = get_model_conversion_mapping(model)
    names = [
        name
        for name, module in modules.items()
        if (isinstance(module, nn.Linear) or name.endswith(".experts")) and name not in stored
    ]
    wide = [_pattern_for(name, stored, on_loading) for name in names]
    # Other readers, such as vLLM, know a module only by the name that its tensors are stored under.
    renamings = [x for x in _on_saving(model) if not isinstance(x, WeightConverter)]
    for name in names:
        other = (_renamed(f"{name}.weight", renamings) or name).removesuffix(".weight")
        if other != name and all(should_convert_module(x, [other]) for x in stored):
            wide.append(other)
    block = _stored_block(list(stored.values()))
    return FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=wide)


class _Saver(FineGrainedFP8HfQuantizer):
    """`save_pretrained` asks a model's quantizer for the tensors to store."""

    is_trainable = True  # adapters are, over frozen layers

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, block = model.state_dict(), self.quantization_config.weight_block_size
        in_fp8 = _stored_in_fp8(model)
        for name, layer in _frozen_layers(model).items():
            weight, key = layer.operands()[0], f"{name}.weight_scale_inv"
            scale = state.pop(key)
            if name not in in_fp8:
                state[f"{name}.weight"] = dequantize(weight, scale, torch.float32).to(model.dtype)
            elif block:
                state[key] = _regrid(scale, weight.shape, _OUR_BLOCK, block)
            else:
                state[key] = scale[0, 0].clone()
        return state, {}


def record_format(model: Any) -> None:
    """Makes `save_pretrained` write a checkpoint that stock transformers loads."""
    if config := _describe(model):
        model.config.quantization_config = config
        model.hf_quantizer = _Saver(config)
        model._weight_conversions = None  # saving would undo them, a dequantising on load too
    elif isinstance(getattr(model, "hf_quantizer", None), FineGrainedFP8HfQuantizer):
        model.hf_quantizer.remove_quantization_config(model)
