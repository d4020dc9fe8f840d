"""vLLM's entry point. It registers names, and what they name is imported only if it is chosen."""

import contextlib
import os
from typing import Any

from .release import ARCHITECTURE, QUANTIZATION, is_tested, require_tested

_PACKAGE = f"{__package__}.parts"


class _HybridLimits:
    """What vLLM calls while it makes the config of a hybrid."""

    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        require_tested()

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        from .parts.limits import verify_and_update

        verify_and_update(vllm_config)


def _register_hybrid() -> None:
    from transformers import AutoConfig
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.model_executor.models.registry import ModelRegistry

    from ..hybrid.config import SDMHybridConfig

    AutoConfig.register(SDMHybridConfig.model_type, SDMHybridConfig, exist_ok=True)
    ModelRegistry.register_model(ARCHITECTURE, f"{_PACKAGE}.hybrid:HybridForVllm")
    MODELS_CONFIG_MAP[ARCHITECTURE] = _HybridLimits


def _register_attention() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{_PACKAGE}.backends.ForTheModel")


def _register_fp8() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

    @register_quantization_config(QUANTIZATION)
    class Deferred(QuantizationConfig):
        """vLLM asks every method whether it wants a checkpoint, but builds only the chosen one."""

        def __new__(cls) -> Any:
            """vLLM calls the class itself for a checkpoint that is not quantised."""
            from .parts.on_load import OnLoadConfig

            return OnLoadConfig()

        @classmethod
        def override_quantization_method(
            cls, checkpoint: dict[str, Any], chosen: str | None, **_: Any
        ) -> str | None:
            return QUANTIZATION if chosen == QUANTIZATION else None

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def from_config(cls, checkpoint: dict[str, Any]) -> Any:
            from .parts.fp8 import BlockScaledConfig

            return BlockScaledConfig.from_config(checkpoint)


def _register_gated_delta() -> None:
    """It replaces vLLM's class for the whole process, so it waits to be asked."""
    require_tested()
    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    from .parts.qwen import OurGatedDeltaNet

    if op_registry_oot.get(name := "QwenGatedDeltaNetAttention") is not OurGatedDeltaNet:
        PluggableLayer.register_oot(name=name)(OurGatedDeltaNet)


def register() -> None:
    """Another release of vLLM must still start. It gets an error once it chooses any of these."""
    tolerated = () if is_tested() else (Exception,)
    for part in (_register_hybrid, _register_attention, _register_fp8):
        with contextlib.suppress(*tolerated):
            part()
    if os.environ.get("SDM_OPS_GATED_DELTA") == "1":
        _register_gated_delta()
