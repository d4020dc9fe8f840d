"""Keeps the FP8 copies from which wide experts are served, and keeps them current."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ...gemm.layer import quantize_weight
from ...runtime.torch_internals import version_of


@dataclass
class _Copy:
    data: Tensor
    scale: Tensor
    place: tuple[Any, ...]  # the weight's address, dtype and shape
    version: int | None  # the weight's, or None if it may have changed unseen


_copies = WeakIdKeyDictionary()  # by weight


@torch.compiler.disable
def _outdate_all(*_: Any) -> None:
    for copy in _copies.values():
        copy.version = None


@functools.cache
def _follow_optimizers() -> None:
    """A fused optimiser gives a weight no new version, nor does one that steps a master copy."""
    register_optimizer_step_post_hook(_outdate_all)


@torch.compiler.disable
@torch.inference_mode(False)  # so that it can be written again in any mode
def quantized_copy(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Written again in place while the weight stays where it is, since a graph may read it."""
    place, version = (weight.data_ptr(), weight.dtype, weight.shape), version_of(weight)
    copy = _copies.get(weight)
    if copy is None or copy.place != place:
        _follow_optimizers()
        copy = _copies[weight] = _Copy(*quantize_weight(weight), place, version)
    elif copy.version != version:
        data, scale = quantize_weight(weight)
        copy.data.copy_(data)
        copy.scale.copy_(scale)
        copy.version = version
    return copy.data, copy.scale
