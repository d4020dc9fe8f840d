"""A hybrid of attention and sparse delta memory, for transformers. docs/model.md is its reference.

Importing this module registers the model type "sdm_hybrid" with the Auto classes.
"""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ..hybrid.config import SDMHybridConfig
from .cache import SDMHybridCache
from .modeling import SDMHybridForCausalLM, SDMHybridModel

__all__ = ["SDMHybridCache", "SDMHybridConfig", "SDMHybridForCausalLM", "SDMHybridModel"]

AutoConfig.register(SDMHybridConfig.model_type, SDMHybridConfig, exist_ok=True)
AutoModel.register(SDMHybridConfig, SDMHybridModel, exist_ok=True)
AutoModelForCausalLM.register(SDMHybridConfig, SDMHybridForCausalLM, exist_ok=True)
