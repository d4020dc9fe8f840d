"""Divides the GPU's memory between a hybrid's recurrent states and vLLM's pages.

It is plain arithmetic on the config, so the scheduler and every worker agree on the pool's size.
vLLM measures what the pool leaves, and gives that to the pages.
"""

from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ...hybrid.architecture import POOL_DTYPES, Architecture
from ...hybrid.language_model import LanguageModel
from ...memory.pools.layout import MAX_CAPACITY
from ..ledger import PoolSize
from .sharding import Shards

BANK_BYTES = "sdm_bank_bytes"  # the user's key in `additional_config`
_POOL_SIZE = "sdm_pool_size"  # ours

_GIB = 2**30
_INDEX_BYTES = 4  # of an entry of a map, or of the stack of free places
_MAP_SHARE = 1 / 8  # the most of the pool's bytes that go to maps
_LIKELY_WRITTEN = 1 / 8  # of a bank. It only sets the proportion of banks to pages.
_SPARE_ROWS = 64  # at least, for snapshots

logger = init_logger("vllm.sdm_ops")


def pool_size(config: Any) -> PoolSize:
    return PoolSize(*config.additional_config[_POOL_SIZE])


def _room(config: Any, architecture: Architecture) -> float:
    """What the weights leave on one rank."""
    with torch.device("meta"):
        model = LanguageModel(architecture)
    Shards(config.parallel_config.tensor_parallel_size, 0).divide(model)
    weights = sum(x.numel() for x in model.parameters()) * config.model_config.dtype.itemsize
    share = config.cache_config.resolved_gpu_memory_utilization
    return max(current_platform.get_device_total_memory() * share - weights, 0)


def _bank_bytes(config: Any, architecture: Architecture, request_bytes: float) -> float:
    """`request_bytes` is what one request's recurrent states are likely to take."""
    if (given := config.additional_config.get(BANK_BYTES)) is not None:
        if not isinstance(given, int) or given <= 0:
            raise ValueError(
                f"sdm_ops: expected {BANK_BYTES} to be a positive integer, got {given!r}"
            )
        return given
    room, drafts = _room(config, architecture), config.speculative_config
    if config.cache_config.kv_cache_memory_bytes or (drafts and drafts.method == "draft_model"):
        return room / 2

    length, ranks = config.model_config.max_model_len, config.parallel_config.tensor_parallel_size
    kept = [
        min(architecture.window_of(i) or length, length) for i in architecture.attention_layers()
    ]
    kv_heads = max(architecture.num_key_value_heads // ranks, 1)
    key_and_value = 2 * kv_heads * architecture.head_dim * config.model_config.dtype.itemsize
    in_flight = 2 * config.scheduler_config.max_num_batched_tokens * len(kept) * key_and_value
    activations = max(room / 10, 3 * _GIB)
    share = request_bytes / (request_bytes + sum(kept) * key_and_value)
    return max((room - activations - in_flight) * share, room / 2)


def _matrix_bytes(config: Any, architecture: Architecture) -> int:
    """Of one request's gated delta states on one rank."""
    shards, dtype = (
        Shards(config.parallel_config.tensor_parallel_size, 0),
        config.model_config.dtype,
    )
    _, heads, K, V, width = sizes = shards.local_sizes(architecture.delta_sizes())
    of_layer = (
        heads * K * V * torch.float32.itemsize + (width - 1) * sum(sizes.channels) * dtype.itemsize
    )
    return len(architecture.linear_layers()) * of_layer


def size_pool(config: Any, architecture: Architecture) -> None:
    """Records the pool's size in the config, and lowers `max_num_seqs` to the rows that it has."""
    memory, layers = architecture.memory_config(), len(architecture.memory_layers)
    heads = Shards(config.parallel_config.tensor_parallel_size, 0).local(memory.num_heads)
    slots_per_row = layers * heads * memory.slots_per_head
    itemsize = POOL_DTYPES[architecture.pool_dtype or "float32"].itemsize
    slot_bytes = memory.dim // memory.num_heads * itemsize + _INDEX_BYTES
    # A row takes `row_bytes` whatever it holds, and up to `full_bytes` of the heap.
    matrix_bytes, full_bytes = _matrix_bytes(config, architecture), slots_per_row * slot_bytes
    row_bytes = slots_per_row * _INDEX_BYTES + matrix_bytes
    likely_bytes = row_bytes + _LIKELY_WRITTEN * full_bytes
    total = _bank_bytes(config, architecture, likely_bytes)
    if total < row_bytes + full_bytes:
        raise ValueError(
            f"sdm_ops: one request's state may take {(row_bytes + full_bytes) / _GIB:.2f} GiB, and "
            f"only {total / _GIB:.2f} GiB is left for it: raise --gpu-memory-utilization, or "
            f"{BANK_BYTES} in --additional-config"
        )

    asked, row_share = (
        config.scheduler_config.max_num_seqs,
        _MAP_SHARE + matrix_bytes / likely_bytes,
    )
    most_rows = max(int(min(total * row_share, total - full_bytes) // row_bytes), 1)
    most_rows = max(most_rows, int(total // (row_bytes + full_bytes)))
    requests = config.scheduler_config.max_num_seqs = min(asked, most_rows)
    for_snapshots = max(requests, _SPARE_ROWS) if config.cache_config.enable_prefix_caching else 0
    rows = min(requests + for_snapshots, most_rows)
    capacity = int(
        min((total - rows * row_bytes) // slot_bytes, rows * slots_per_row, MAX_CAPACITY)
    )
    size = PoolSize(rows, capacity, slots_per_row, layers * heads * memory.num_writes)
    config.additional_config = config.additional_config | {_POOL_SIZE: list(size)}
    logger.info(
        "sdm_ops: max_num_seqs is %d%s. The recurrent states take %.4g GiB%s.",
        requests,
        f", not {asked}, since no more rows fit" if requests < asked else "",
        (capacity * slot_bytes + rows * row_bytes) / _GIB,
        f", which holds {capacity / slots_per_row:.1f} requests that write every slot, and more "
        "that write fewer"
        if layers
        else "",
    )
