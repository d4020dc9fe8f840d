"""Plans widening the e4m3 keys and values of long prompts once, before Hopper's prefill kernel."""

from typing import NamedTuple

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.dtypes import E4M3
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec
from . import records
from .inputs import Attention
from .records import Batch, Heads

_MIN_ROWS = 2048  # of a request and KV head
_SCRATCH_BYTES = 128 * 2**20  # or, if that is more, one key for each query token
_WARPS_PER_SM = 64


class Widening(NamedTuple):
    """As in csrc/attention/prefill/widening.cuh."""

    keys_per_token: int = 0
    min_tokens: int = 0


class Widened(NamedTuple):
    """The keys and values are `[rows, Hkv, size]`."""

    rule: Widening = Widening()
    keys: TensorSpec | None = None
    values: TensorSpec | None = None


def plan_widening(
    plan: PlanBuilder, x: Attention[TensorSpec], batch: Batch, heads: Heads
) -> Widened:
    min_tokens = ceil_div(_MIN_ROWS, heads.group)
    if x.k_cache.dtype != E4M3 or min(batch.max_queries, batch.tokens) < min_tokens:
        return Widened()
    row_bytes = 2 * heads.kv * (heads.key_size + heads.value_size)
    affordable = _SCRATCH_BYTES // (row_bytes * batch.tokens)
    useful = ceil_div(batch.most_keys(), batch.tokens if batch.requests == 1 else min_tokens)
    rule = Widening(max(1, min(affordable, useful)), min_tokens)
    rows = rule.keys_per_token * batch.tokens
    keys = plan.empty((rows, heads.kv, heads.key_size), x.q.dtype)
    values = plan.empty((rows, heads.kv, heads.value_size), torch.float16)
    kernel = cuda_kernel(
        "attention/prefill/widen.cu", "widen_cache", pdl=True, Query=x.q.dtype,
        Page=x.page_table.dtype, **records.request_types(x),
    )  # fmt: skip
    launch = kernel.over_warps(
        min(rows, _WARPS_PER_SM * plan.card.sms), keys=keys, values=values, k_cache=x.k_cache,
        v_cache=x.v_cache, page_table=records.table_by_request(x), **records.request_arguments(x),
        sizes=batch, heads=heads, widening=rule, page_count=x.k_cache.shape[0],
    )  # fmt: skip
    plan.launch(launch)
    return Widened(rule, keys, values)
