"""Runs Hugging Face models on these ops. docs/transformers.md is its reference.

Importing this module registers `attn_implementation="sdm_ops"`.
"""

from .integrations.transformers import PagedCache, use_fp8_linear
from .integrations.transformers import _PagedLayer as _PagedLayer  # pickles of 0.1.0 name it here

__all__ = ["PagedCache", "use_fp8_linear"]
