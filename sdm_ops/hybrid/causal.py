"""Causal attention for training, in windows and documents, with no mask of the length squared."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from ..runtime.sizes import ceil_div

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


class Visibility(NamedTuple):
    """Which keys each query sees: those from its first key to its own."""

    reach: int  # the most keys that any query sees
    first_keys: Tensor | None  # [T]. None is plain causal attention.
    flex_mask: BlockMask | None

    @classmethod
    def of_documents(cls, first_tokens: Tensor, reach: int) -> "Visibility":
        """`first_tokens [T]` is where each token's document starts."""
        tokens = torch.arange(len(first_tokens), device=first_tokens.device)
        first_keys = first_tokens.maximum(tokens - reach + 1)
        uses_flex = first_keys.is_cuda and len(first_keys) > _QUERIES_AT_ONCE
        return cls(reach, first_keys, block_mask(first_keys) if uses_flex else None)

    @classmethod
    def of_rows(cls, positions: Tensor, window: int | None) -> "Visibility":
        """Each row is one document."""
        if window is None or window >= len(positions):
            return cls(len(positions), None, None)
        return cls.of_documents(torch.zeros_like(positions), window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """On `[B, T, heads, head_dim]`."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self.first_keys is None:
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        elif self._suits_flex(q):
            flex: Any = (
                flex_attention if torch.compiler.is_compiling() else _compiled_flex_attention()
            )
            out = flex(q, k, v, block_mask=self.flex_mask, enable_gqa=True)
        else:
            out = _sdpa_in_strips(q, k, v, self.first_keys, self.reach)
        return out.transpose(1, 2)

    def _suits_flex(self, q: Tensor) -> bool:
        return self.flex_mask is not None and q.itemsize == 2 and q.shape[3] in _FLEX_HEAD_DIMS

    def to(self, device: torch.device) -> "Visibility":
        """A block mask holds a function of the first keys, so it is made again."""
        if self.first_keys is None or self.first_keys.device == torch.device(device):
            return self
        return self.of_documents(self.first_keys.to(device), self.reach)
