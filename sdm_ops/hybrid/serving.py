"""The mixer for serving: ragged requests that continue from paged caches and pools of banks."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..attention.ops import append_kv, append_kv_rotary, paged_attention
from ..memory.layer import SparseDeltaMemory
from ..memory.ops import memory_step
from .architecture import Architecture
from .layers import HybridLayer, Rotation

State = tuple[Tensor, ...]  # of one layer, for all requests: a pool, or the caches of K and V


class Batch(NamedTuple):
    """Where N requests stand, whose T new tokens lie in one row. All layers share it."""

    rows: Tensor  # [N], in the pools; -1 for padding
    page_table: Tensor  # [N, pages]
    seq_lens: Tensor  # [N], the new tokens included
    cu_seqlens: Tensor | None  # [N + 1], unless each request has one token
    max_seqlen: int  # the most new tokens of a request
    slots: Tensor  # [T], in the caches; -1 for padding
    window: int | None


class ServingMixer(NamedTuple):
    batch: Batch
    state: State

    def _append(self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
        """Returns the rotated queries, in the dtype of the caches."""
        (k_cache, v_cache), slots = self.state, self.batch.slots
        cos, sin = (x[0, :, 0] for x in rotation)
        if q.dtype == k_cache.dtype and cos.shape[1] % 8 == 0:
            return append_kv_rotary(k_cache, v_cache, q[0], k[0], v[0], slots, cos, sin)
        q, k, v = (x[0].to(k_cache.dtype) for x in (rotation.apply(q), rotation.apply(k), v))
        append_kv(k_cache, v_cache, k, v, slots)
        return q

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
        batch, (k_cache, v_cache) = self.batch, self.state
        out, _ = paged_attention(
            self._append(q, k, v, rotation), k_cache, v_cache, batch.page_table, batch.seq_lens,
            cu_seqlens_q=batch.cu_seqlens, max_seqlen_q=batch.max_seqlen,
            window_left=(batch.window or 0) - 1,
        )  # fmt: skip
        return out[None].to(q.dtype)

    def remember(self, memory: SparseDeltaMemory, x: Tensor, norm: nn.RMSNorm) -> Tensor:
        batch, (pool,) = self.batch, self.state
        by_request = x if batch.cu_seqlens is not None else x.transpose(0, 1)
        tokens, gate = memory.project_in(by_request, norm=norm)
        y = memory_step(pool, batch.rows, *tokens, batch.cu_seqlens, max_seqlen=batch.max_seqlen)
        return memory.project_out(y, gate, residual=by_request).view(x.shape)


def new_states(
    layers: Iterable[HybridLayer],
    architecture: Architecture,
    like: Tensor,
    rows: int,
    pages: int,
    page_size: int,
) -> list[State]:
    """For activations `like` these. A GPU's attention has no float32, so takes bfloat16."""
    cache_dtype = torch.bfloat16 if like.is_cuda and like.itemsize > 2 else like.dtype
    shape = pages, page_size, architecture.num_key_value_heads, architecture.head_dim
    return [
        (layer.memory.new_pool(rows, architecture.pool_dtype_for(like.dtype)),)
        if layer.memory is not None
        else (like.new_empty(shape, dtype=cache_dtype), like.new_empty(shape, dtype=cache_dtype))
        for layer in layers
    ]
