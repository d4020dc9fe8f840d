"""Our FP8 ops for a 16-bit checkpoint. Each layer is quantised as soon as it has been loaded."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.utils import replace_parameter

from ...gemm.inputs import ROW_MULTIPLE
from ...gemm.layer import quantize_weight
from ...runtime.dtypes import E4M3
from ..release import QUANTIZATION
from .experts import RunsFp8Moe, can_run
from .fp8 import MIN_CAPABILITY, RunsFp8Linear, refuse_batch_invariance


def _quantize(layer: nn.Module, name: str) -> None:
    """Into the parameters that an FP8 checkpoint has. vLLM may ask twice."""
    weight = getattr(layer, name)
    if weight.dtype != E4M3:
        data, scale = quantize_weight(weight)
        replace_parameter(layer, name, data)
        replace_parameter(layer, f"{name}_scale_inv", scale)


class OnLoadLinearMethod(RunsFp8Linear, OnlineLinearBase):
    def process_weights_after_loading(self, layer: Any) -> None:
        _quantize(layer, "weight")


class OnLoadExpertsMethod(RunsFp8Moe, OnlineMoEMethodBase):
    def process_weights_after_loading(self, layer: Any) -> None:
        _quantize(layer, "w13_weight")
        _quantize(layer, "w2_weight")


def _suits_fp8_linear(layer: Any) -> bool:
    """A replicated layer is small, and may be a router, whose choices a rounding would change."""
    if not isinstance(layer, ColumnParallelLinear | RowParallelLinear):
        return False
    sizes = layer.input_size_per_partition, layer.output_size_per_partition
    return all(size % ROW_MULTIPLE == 0 for size in sizes)


class OnLoadConfig(QuantizationConfig):
    """It is no `Fp8Config`, from which a model would conclude that its checkpoint holds FP8."""

    def __init__(self) -> None:
        refuse_batch_invariance()
        super().__init__()

    @classmethod
    def get_name(cls) -> str:
        return QUANTIZATION

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OnLoadConfig":
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        """None leaves a layer as it would be without quantisation."""
        if isinstance(layer, LinearBase):
            return OnLoadLinearMethod() if _suits_fp8_linear(layer) else UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts) and can_run(layer, prefix):
            return OnLoadExpertsMethod(layer.moe_config)
        return None
