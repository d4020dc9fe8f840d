"""The mixer for training: whole sequences with gradients, and no mask of the length squared."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from ..memory.layer import SparseDeltaMemory
from ..runtime.sizes import ceil_div
from .layers import Rotation
from .packing import Packing

_FLEX_BLOCK = 128
_FLEX_HEAD_DIMS = (32, 64, 128, 256)
_QUERIES_AT_ONCE = 256  # where SDPA is given a mask


def block_mask(first_keys: Tensor) -> BlockMask:
    """For queries that each see the keys from `first_keys[i]`, which never falls, to their own."""
    T = len(first_keys)
    blocks = torch.arange(ceil_div(T, _FLEX_BLOCK), device=first_keys.device)
    padded = F.pad(first_keys, (0, len(blocks) * _FLEX_BLOCK - T), value=T)
    earliest, latest = (padded.view(-1, _FLEX_BLOCK)[:, i, None] for i in (0, -1))
    touched = (blocks >= earliest // _FLEX_BLOCK) & (blocks <= blocks[:, None])
    whole = (blocks * _FLEX_BLOCK >= latest) & (blocks < blocks[:, None])

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        chosen = chosen[None, None].int()
        return chosen.sum(-1).int(), chosen.argsort(descending=True, stable=True).int()

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= padded[query])

    lists = *listed(touched & ~whole), *listed(whole)
    return BlockMask.from_kv_blocks(*lists, _FLEX_BLOCK, is_seen, seq_lengths=(T, T))


@functools.cache
def _compiled_flex_attention() -> Callable[..., Any]:
    """Uncompiled, it would hold all the scores at once."""
    return torch.compile(flex_attention)


def _masked_sdpa(q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor) -> Tensor:
    """The queries are the last of the keys."""
    keys = torch.arange(k.shape[2], device=q.device)
    seen = (keys >= first_keys[:, None]) & (keys <= keys[-q.shape[2] :, None])
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def _sdpa_in_strips(q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor, reach: int) -> Tensor:
    """The backward makes each strip's mask again, so that only one exists at a time."""
    strips = []
    for begin in range(0, q.shape[2], _QUERIES_AT_ONCE):
        queries = slice(begin, begin + _QUERIES_AT_ONCE)
        keys = slice(max(begin - reach + 1, 0), queries.stop)
        parts = q[:, :, queries], k[:, :, keys], v[:, :, keys], first_keys[queries] - keys.start
        is_alone = q.shape[2] <= _QUERIES_AT_ONCE
        strips.append(
            _masked_sdpa(*parts)
            if is_alone
            else checkpoint(_masked_sdpa, *parts, use_reentrant=False)
        )
    return torch.cat(strips, 2)


@dataclasses.dataclass(frozen=True)
class TrainingMixer:
    reach: int  # the most keys that any token sees
    first_keys: Tensor | None  # [T]: that each token sees. None is plain causal attention.
    cu_seqlens: Tensor | None
    flex_mask: BlockMask | None

    @classmethod
    def _make(cls, reach: int, first_keys: Tensor, cu_seqlens: Tensor | None) -> "TrainingMixer":
        uses_flex = first_keys.is_cuda and len(first_keys) > _QUERIES_AT_ONCE
        return cls(reach, first_keys, cu_seqlens, block_mask(first_keys) if uses_flex else None)

    @classmethod
    def of_rows(cls, x: Tensor, window: int | None) -> "TrainingMixer":
        """Each row of `x [B, T, .]` is one whole sequence."""
        T = x.shape[1]
        if window is None or window >= T:
            return cls(T, None, None, None)
        return cls._make(window, (torch.arange(T, device=x.device) - window + 1).clamp(min=0), None)

    @classmethod
    def of_documents(
        cls, packing: Packing, position_ids: Tensor, window: int | None
    ) -> "TrainingMixer":
        """For the one row that `packing` gives."""
        T = packing.live.shape[1]
        reach, starts = (
            T if window is None else min(window, T),
            packing.document_starts(position_ids),
        )
        tokens = torch.arange(len(starts), device=starts.device)
        # One offset for each token, of which the last are those of empty documents.
        offsets = F.pad(tokens.where(starts, len(tokens)).sort().values, (0, 1), value=len(tokens))
        first_keys = offsets[starts.cumsum(0) - 1].maximum(tokens - reach + 1)
        return cls._make(reach, first_keys, offsets.minimum(packing.live.sum()))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (rotation.apply(q), rotation.apply(k), v))
        if self.first_keys is None:
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        elif self.flex_mask is not None and q.itemsize == 2 and q.shape[3] in _FLEX_HEAD_DIMS:
            flex: Any = (
                flex_attention if torch.compiler.is_compiling() else _compiled_flex_attention()
            )
            out = flex(q, k, v, block_mask=self.flex_mask, enable_gqa=True)
        else:
            out = _sdpa_in_strips(q, k, v, self.first_keys, self.reach)
        return out.transpose(1, 2)

    def remember(self, memory: SparseDeltaMemory, x: Tensor, norm: nn.RMSNorm) -> Tensor:
        return x + memory(norm(x), self.cu_seqlens)
