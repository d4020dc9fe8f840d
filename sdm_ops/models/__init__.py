"""A hybrid of attention and sparse delta memory, for transformers. docs/model.md is its reference.

Importing this module registers the model type "sdm_hybrid" with the Auto classes, and with peft.
"""

import contextlib

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ..runtime.private_names import unsupported_release

try:
    from ..hybrid.config import SDMHybridConfig
    from .cache import SDMHybridCache
    from .convert import add_memory
    from .modeling import SDMHybridForCausalLM, SDMHybridModel
    from .state import SDMHybridState
except ImportError as cause:
    raise unsupported_release("transformers", cause) from cause

__all__ = [
    "SDMHybridCache",
    "SDMHybridConfig",
    "SDMHybridForCausalLM",
    "SDMHybridModel",
    "SDMHybridState",
    "add_memory",
]

AutoConfig.register(SDMHybridConfig.model_type, SDMHybridConfig, exist_ok=True)
AutoModel.register(SDMHybridConfig, SDMHybridModel, exist_ok=True)
AutoModelForCausalLM.register(SDMHybridConfig, SDMHybridForCausalLM, exist_ok=True)

# LoRA's default targets are the queries and values, of attention and of the memory. The memory's
# output is one too, since a memory that `add_memory` made has no effect until that changes.
with contextlib.suppress(ImportError):
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as _LORA_TARGETS

    _LORA_TARGETS.setdefault(SDMHybridConfig.model_type, ["qkv_proj", "Wq_read", "Wv_write", "Wo"])
