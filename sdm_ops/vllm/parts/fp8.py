"""Our FP8 ops for the linear layers and the experts of a block-scaled checkpoint."""

import re
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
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
from .small_blocks import SmallBlockLinearMethod

MIN_CAPABILITY = 89
_BLOCK_SHAPE = [BLOCK, BLOCK]
_BLOCK_SHAPES = [[side, side] for side in (BLOCK, 64, 32, 16)]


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
        """They are as the op takes them. They also stay the objects that a reload writes to."""


def refuse_batch_invariance() -> None:
    """A product's tiles, and so its order of summing, depend on its number of rows."""
    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError(f"{QUANTIZATION} does not support VLLM_BATCH_INVARIANT=1")


def _decoder_layer_of(name: str) -> str:
    return re.sub(r"(\.\d+)\.\D*$", r"\1", name)


class BlockScaledConfig(Fp8Config):
    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Fp8Config:
        refuse_batch_invariance()
        if (method := config.get("quant_method")) != "fp8":
            raise ValueError(f"{QUANTIZATION}: expected quant_method 'fp8', got {method!r}")
        if (block := config.get("weight_block_size")) not in _BLOCK_SHAPES:
            raise ValueError(
                f"{QUANTIZATION}: expected weight_block_size among {_BLOCK_SHAPES}, got {block!r}"
            )
        return super().from_config(config)

    def _is_skipped(self, prefix: str) -> bool:
        return is_layer_skipped(
            prefix=prefix,
            ignored_layers=self.ignored_layers,
            fused_mapping=self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        )

    def _experts_method(self, layer: Any, prefix: str) -> Any:
        # transformers and vLLM may have different names for the block that holds the experts.
        skipped = [_decoder_layer_of(x) for x in self.ignored_layers if x.endswith(".experts")]
        if _decoder_layer_of(prefix) in skipped:
            return UnquantizedFusedMoEMethod(layer.moe_config)
        is_e4m3 = self.store_dtype in (None, "fp8") and self.weight_block_size == _BLOCK_SHAPE
        if is_e4m3 and can_run(layer, prefix):
            return BlockScaledExpertsMethod(self, layer)
        return super().get_quant_method(layer, prefix)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts) or self._is_skipped(prefix):
            return super().get_quant_method(layer, prefix)
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        joined = getattr(layer, "output_partition_sizes", [])
        if self.weight_block_size == _BLOCK_SHAPE and not any(n % BLOCK for n in joined[:-1]):
            return BlockScaledLinearMethod()
        return SmallBlockLinearMethod(self.weight_block_size[0])
