"""`fp8_moe` for a model's experts. vLLM still routes, and loads them."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8MoEMethod

from ...gemm.inputs import BLOCK, ROW_MULTIPLE
from ...gemm.moe_inputs import MAX_EXPERTS, MAX_TOP_K
from ...gemm.moe_ops import fp8_moe
from ...runtime.log import logger
from ..release import QUANTIZATION


def can_run(layer: Any, prefix: str) -> bool:
    """Plain SwiGLU, in whole blocks on this rank. The log names a layer that is anything else."""
    config = layer.moe_config
    options = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    suits = (
        layer.activation is MoEActivation.SILU
        and all(option is None for option in options)
        and not (config.has_bias or layer.apply_router_weight_on_input)
        and config.hidden_dim % ROW_MULTIPLE == 0
        and config.intermediate_size_per_partition % BLOCK == 0
        and config.num_local_experts <= MAX_EXPERTS
        and config.experts_per_token <= MAX_TOP_K
    )
    if not suits:
        logger.warning("%s: fp8_moe cannot run %s, which stays vLLM's own", QUANTIZATION, prefix)
    return suits


class RunsFp8Moe:
    """The part of a method that does not depend on how the weights were loaded."""

    supports_pre_processed_weights = False
    accepts_quantized_input = False
    supports_eplb = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels have one."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Any:
        """vLLM runs any shared experts itself."""
        if layer.expert_map is not None:  # it gives -1 for an expert on another rank
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        gate_up = layer.w13_weight, layer.w13_weight_scale_inv
        return fp8_moe(
            x, topk_ids, topk_weights, *gate_up, layer.w2_weight, layer.w2_weight_scale_inv
        )


class BlockScaledExpertsMethod(RunsFp8Moe, Fp8MoEMethod):
    """It keeps its parent's parameters, in the checkpoint's layout, and chooses no other kernel."""

    def __init__(self, config: Fp8Config, layer: Any) -> None:
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        self.quant_config, self.block_quant = config, True
        self.weight_block_size = self.moe_block_shape = config.weight_block_size
        self.weight_scale_name, self.weight_scale_refine = "weight_scale_inv", None

    def process_weights_after_loading(self, layer: Any) -> None:
        """They are as `fp8_moe` takes them."""
