"""Our FP8 ops for a 16-bit checkpoint. Each layer is quantised as soon as it has been loaded."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase

from ...gemm.inputs import ROW_MULTIPLE
from ...gemm.layer import quantize_weight
from ...runtime.dtypes import E4M3
from .experts import RunsFp8Moe, can_run
from .fp8 import BlockScaledConfig, RunsFp8Linear


def _quantize(layer: nn.Module, name: str) -> None:
    """Into the parameters that an FP8 checkpoint has. vLLM may ask twice."""
    weight = getattr(layer, name)
    if weight.dtype != E4M3:
        data, scale = quantize_weight(weight)
        setattr(layer, name, nn.Parameter(data, requires_grad=False))
        setattr(layer, f"{name}_scale_inv", nn.Parameter(scale, requires_grad=False))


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


class OnLoadConfig(BlockScaledConfig):
    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        """None leaves a layer as it would be without quantisation."""
        if isinstance(layer, LinearBase):
            return OnLoadLinearMethod() if _suits_fp8_linear(layer) else UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts) and can_run(layer, prefix):
            return OnLoadExpertsMethod(layer.moe_config)
        return None
