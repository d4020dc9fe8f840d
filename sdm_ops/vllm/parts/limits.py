"""Fits vLLM's config to a hybrid: it refuses what does not work, and sets up the banks."""

from typing import Any

from vllm import envs

from .budget import size_pool

MEMORY_OP, DELTA_OP = "sdm_memory", "sdm_delta"  # in vLLM's namespace
_SCHEDULER, _WORKER = f"{__package__}.scheduler.new_scheduler", f"{__package__}.worker.HybridWorker"
_DRAFT_METHODS = "ngram", "ngram_gpu", "draft_model"
# A short prompt is bound by the host's launches, so those up to here run in graphs.
_PROMPT_GRAPHS = [
    1,
    2,
    4,
    8,
    16,
    *range(32, 256, 32),
    *range(256, 1024, 64),
    *range(1024, 2049, 128),
]
_GRAPH_OPTIONS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)


def _unsupported_drafts(drafts: Any) -> dict[str, object]:
    if drafts is None:
        return {}
    return {
        f"the speculative method {drafts.method}": drafts.method not in _DRAFT_METHODS,
        "adaptive verification": drafts.enable_adaptive_verification,
    }


def _unsupported(config: Any) -> dict[str, object]:
    parallel, model = config.parallel_config, config.model_config
    return {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo": parallel.use_ubatching,
        **_unsupported_drafts(config.speculative_config),
        "--enable-lora": config.lora_config,
        "--kv-transfer-config": config.kv_transfer_config,
        "--kv-offloading-size": config.cache_config.kv_offloading_size,
        "--quantization (set fp8 in its config)": model.quantization,
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size,
        "VLLM_BATCH_INVARIANT=1": envs.VLLM_BATCH_INVARIANT,
        "--runner pooling": model.runner_type != "generate",
        "--scheduler-cls": config.scheduler_config.scheduler_cls not in (None, _SCHEDULER),
        "--worker-cls (use --worker-extension-cls)": parallel.worker_cls not in ("auto", _WORKER),
    }


def _set_up_graphs(compilation: Any, max_tokens: int) -> None:
    """Piecewise graphs leave our ops to Python, as they do attention. [] splits nothing."""
    if compilation.splitting_ops is None:
        compilation.splitting_ops = [*compilation._attention_ops, "vllm::unified_kv_cache_update"]
    for name in (f"vllm::{MEMORY_OP}", f"vllm::{DELTA_OP}"):
        if compilation.splitting_ops and name not in compilation.splitting_ops:
            compilation.splitting_ops.append(name)
    if all(getattr(compilation, name) is None for name in _GRAPH_OPTIONS):
        sizes = [size for size in _PROMPT_GRAPHS if size <= max_tokens]
        compilation.prefill_cudagraph_capture_token_sizes = sizes


def verify_and_update(config: Any) -> None:
    if refused := [name for name, is_set in _unsupported(config).items() if is_set]:
        raise ValueError(f"sdm_ops: a hybrid model does not support {', '.join(refused)}")
    architecture = config.model_config.hf_config.architecture()
    if not architecture.attention_layers():
        config.cache_config.enable_prefix_caching = False  # vLLM's needs pages of some layer
    if architecture.memory_layers or architecture.linear_layers():
        config.scheduler_config.scheduler_cls = _SCHEDULER
        config.parallel_config.worker_cls = _WORKER
        size_pool(config, architecture)
    _set_up_graphs(config.compilation_config, config.scheduler_config.max_num_batched_tokens)
