"""Runs Hugging Face models on these ops. docs/transformers.md is its reference.

Importing this module registers "sdm_ops" as an `attn_implementation` and as an
`experts_implementation`.
"""

from .integrations.transformers import attention as _attention  # noqa: F401
from .integrations.transformers import experts as _experts  # noqa: F401
from .integrations.transformers.cache import PagedCache, PagedLayer
from .integrations.transformers.fp8 import use_fp8_linear

__all__ = ["PagedCache", "use_fp8_linear"]

_PagedLayer = PagedLayer  # as pickles of 0.1.0 name it
