"""Our FP8 ops for the linear layers and the experts of a block-scaled checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.parameter import BlockQuantScaleParameter

from ...gemm.inputs import BLOCK
from ...gemm.linear_ops import _quantize_fp8_gemm
from ..release import QUANTIZATION
from .experts import BlockScaledExpertsMethod, can_run

_BLOCK_SHAPE = [BLOCK, BLOCK]


class RunsFp8Linear:
    """The part of a method that does not depend on how the weight was loaded."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _quantize_fp8_gemm(x, layer.weight, layer.weight_scale_inv, bias)


@register_weight_loader_v2_supported_method
class BlockScaledLinearMethod(RunsFp8Linear, LinearMethodBase):
    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        K, widths, loader = (
            input_size_per_partition,
            output_partition_sizes,
            attributes["weight_loader"],
        )
        fp8_utils.validate_fp8_block_shape(layer, input_size, output_size, K, widths, _BLOCK_SHAPE)
        layer.weight_block_size = _BLOCK_SHAPE
        layer.weight = fp8_utils.create_fp8_weight_parameter(sum(widths), K, loader)
        layer.weight_scale_inv = fp8_utils.create_fp8_scale_parameter(
            BlockQuantScaleParameter, widths, K, _BLOCK_SHAPE, loader
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        """torch.compile takes plain parameters, and not vLLM's subclasses."""
        layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)
        layer.weight_scale_inv = nn.Parameter(layer.weight_scale_inv.data, requires_grad=False)


class BlockScaledConfig(Fp8Config):
    @classmethod
    def get_min_capability(cls) -> int:
        return 89

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Fp8Config:
        for name, expected in (("quant_method", "fp8"), ("weight_block_size", _BLOCK_SHAPE)):
            if (got := config.get(name)) != expected:
                raise ValueError(f"{QUANTIZATION}: expected {name} {expected!r}, got {got!r}")
        return super().from_config(config)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts) or is_layer_skipped(
            prefix=prefix,
            ignored_layers=self.ignored_layers,
            fused_mapping=self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        ):
            return super().get_quant_method(layer, prefix)
        if isinstance(layer, LinearBase):
            return BlockScaledLinearMethod()
        if can_run(layer, prefix):
            return BlockScaledExpertsMethod(self, layer)
        return super().get_quant_method(layer, prefix)
