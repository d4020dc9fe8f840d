"""Fits vLLM's config to a hybrid: it refuses what does not work, and caps the running requests."""

from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ...hybrid.architecture import POOL_DTYPES
from ...hybrid.language_model import LanguageModel

MEMORY_OP = "sdm_memory"  # in vLLM's namespace
_BANK_SHARE = 0.5  # of the memory that the weights leave. The rest is for pages and activations.
_GIB = 2**30

logger = init_logger("vllm.sdm_ops")


def _unsupported(config: Any) -> dict[str, object]:
    parallel, model = config.parallel_config, config.model_config
    return {
        "--tensor-parallel-size": parallel.tensor_parallel_size > 1,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo": parallel.use_ubatching,
        "--speculative-config": config.speculative_config,
        "--enable-lora": config.lora_config,
        "--kv-transfer-config": config.kv_transfer_config,
        "--kv-offloading-size": config.cache_config.kv_offloading_size,
        "--quantization (set fp8 in its config)": model.quantization,
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size,
        "VLLM_BATCH_INVARIANT=1": envs.VLLM_BATCH_INVARIANT,
        "--enable-sleep-mode": model.enable_sleep_mode,
        "--runner pooling": model.runner_type != "generate",
    }


def _cap_requests(config: Any) -> None:
    """A running request owns a bank in each memory layer."""
    architecture, dtype = config.model_config.hf_config.architecture(), config.model_config.dtype
    slots = len(architecture.memory_layers) * architecture.memory_config().slots_per_head
    each = (
        slots
        * architecture.hidden_size
        * POOL_DTYPES[architecture.pool_dtype or "float32"].itemsize
    )
    if not each:
        return
    with torch.device("meta"):
        weights = sum(x.numel() for x in LanguageModel(architecture).parameters()) * dtype.itemsize
    share = config.cache_config.resolved_gpu_memory_utilization
    usable = current_platform.get_device_total_memory() * share
    room = max(usable - weights, 0) * _BANK_SHARE
    if room < each:
        raise ValueError(
            f"sdm_ops: one request's banks take {each / _GIB:.2f} GiB, and only {room / _GIB:.2f} "
            "GiB is left for them: raise --gpu-memory-utilization"
        )
    asked = config.scheduler_config.max_num_seqs
    allowed = config.scheduler_config.max_num_seqs = min(asked, int(room // each))
    logger.info(
        "sdm_ops: max_num_seqs is %d%s. Each running request's banks take %.4g MiB.",
        allowed,
        f", not {asked}, since no more banks fit" if allowed < asked else "",
        each / 2**20,
    )


def _split_graphs_at_the_memory(compilation: Any) -> None:
    """As at attention, so that piecewise graphs leave it to Python. An empty list splits none."""
    if compilation.splitting_ops is None:
        compilation.splitting_ops = [*compilation._attention_ops, "vllm::unified_kv_cache_update"]
    if compilation.splitting_ops and f"vllm::{MEMORY_OP}" not in compilation.splitting_ops:
        compilation.splitting_ops.append(f"vllm::{MEMORY_OP}")


def verify_and_update(config: Any) -> None:
    if refused := [name for name, is_set in _unsupported(config).items() if is_set]:
        raise ValueError(f"sdm_ops: a hybrid model does not support {', '.join(refused)}")
    _cap_requests(config)
    _split_graphs_at_the_memory(config.compilation_config)
