"""Our FP8 product for the linear layers of a block-scaled checkpoint. Experts stay vLLM's own."""

from typing import Any

import torch
from torch import Tensor, nn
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
from ..vllm_plugin import QUANTIZATION

_BLOCK_SHAPE = [BLOCK, BLOCK]


@register_weight_loader_v2_supported_method
class BlockScaledLinearMethod(LinearMethodBase):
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

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _quantize_fp8_gemm(x, layer.weight, layer.weight_scale_inv, bias)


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
        if isinstance(layer, LinearBase) and not is_layer_skipped(
            prefix=prefix,
            ignored_layers=self.ignored_layers,
            fused_mapping=self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        ):
            return BlockScaledLinearMethod()
        return super().get_quant_method(layer, prefix)
