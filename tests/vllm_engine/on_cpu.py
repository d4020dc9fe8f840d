"""Lets vLLM's CUDA wheel run on a CPU, through a plug-in that only these tests install."""

import importlib.util
import sys
from unittest import mock

import torch

# It must contact nothing, and listen only on the loopback.
LOCAL = dict(
    VLLM_NO_USAGE_STATS=1, DO_NOT_TRACK=1, VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE=1, VLLM_ENABLE_V1_MULTIPROCESSING=0,
)  # fmt: skip
ON_CPU = dict(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")
_libraries = []


def _keep_chunks_and_prefixes():
    """The CPU's platform turns both off for latent attention, which its own back end needs."""
    from vllm.platforms.cpu import CpuPlatform

    usual = CpuPlatform.check_and_update_config

    def update(config):
        steps, cache = config.scheduler_config, config.cache_config
        asked = steps.enable_chunked_prefill, steps.max_num_batched_tokens
        caches_prefixes = cache.enable_prefix_caching
        usual(config)
        if config.model_config is not None and config.model_config.use_mla:
            steps.enable_chunked_prefill, steps.max_num_batched_tokens = asked
            cache.enable_prefix_caching = caches_prefixes

    CpuPlatform.check_and_update_config = staticmethod(update)


def register():
    from vllm.v1.attention.backends.mla.prefill.registry import (
        MLAPrefillBackendEnum,
        register_mla_prefill_backend,
    )
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # That platform ignores the choice of a back end.
    parts = "sdm_ops.vllm.parts"
    register_backend(AttentionBackendEnum.CPU_ATTN, f"{parts}.backends.ForTheModel")
    register_backend(AttentionBackendEnum.CPU_MLA, f"{parts}.backends.ForTheModel")
    register_mla_prefill_backend(MLAPrefillBackendEnum.CPU, f"{parts}.latent.ExpandedPrefill")
    _keep_chunks_and_prefixes()
    # With AMX, vLLM would call kernels that only its CPU wheel has.
    torch.cpu._is_amx_tile_supported = lambda: False
    # vLLM's Qwen3.5 imports it even for text, and no build of it goes with our torch.
    if not importlib.util.find_spec("torchvision"):
        for name in (".transforms", ".transforms.v2"):
            sys.modules[f"torchvision{name}"] = mock.MagicMock(__spec__=None)
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):  # which is in the CPU wheel
        _libraries.append(library := torch.library.Library("_C", "FRAGMENT"))
        library.define("init_cpu_memory_env(int[] nodes) -> ()")
        library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


def install(folder):
    """As a distribution in `folder`, so that vLLM's own processes find it too."""
    (info := folder / "vllm_on_cpu-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-on-cpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\non_cpu = {__name__}:register\n"
    )
