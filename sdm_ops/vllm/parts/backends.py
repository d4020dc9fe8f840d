"""vLLM has one name for a plug-in's attention, and `ForTheModel` picks among our two."""

from vllm.config import get_current_vllm_config_or_none

from .attention import PagedBackend


def __getattr__(name: str) -> type:
    if name != "ForTheModel":
        raise AttributeError(name)
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None or not config.model_config.use_mla:
        return PagedBackend
    from .latent import LatentBackend  # which brings in much of vLLM

    return LatentBackend
