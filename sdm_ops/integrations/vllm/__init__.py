"""The hybrid model, paged attention and FP8 products inside vLLM. docs/vllm.md describes them."""

import importlib.metadata

from ..vllm_plugin import TESTED_RELEASE, is_tested

if not is_tested(_installed := importlib.metadata.version("vllm")):
    raise RuntimeError(
        f"sdm_ops: expected vLLM {TESTED_RELEASE}, on whose internals its plug-in stands, got "
        f"{_installed}. Install the extra `vllm`."
    )
