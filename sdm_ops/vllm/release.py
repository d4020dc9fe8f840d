"""The release of vLLM on whose internals the plug-in is built, and the names that it registers."""

import importlib.metadata

TESTED_RELEASE = "0.35"
ARCHITECTURE = "SDMHybridForCausalLM"
QUANTIZATION = "sdm_fp8"


def is_tested() -> bool:
    return importlib.metadata.version("vllm").startswith(f"{TESTED_RELEASE}.")


def require_tested() -> None:
    if not is_tested():
        raise RuntimeError(
            f"sdm_ops: expected vLLM {TESTED_RELEASE}, on whose internals its plug-in stands, got "
            f"{importlib.metadata.version('vllm')}. Install the extra `vllm`."
        )
