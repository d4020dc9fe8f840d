"""Runs Hugging Face models on these ops. docs/transformers.md is its reference.

Importing this module registers `attn_implementation="sdm_ops"`.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache, CacheLayerMixin

from ..attention.ops import append_kv, paged_attention
from ..gemm.layer import FP8Linear
from ..gemm.ops import fp8_quantize

__all__ = ["PagedCache", "use_fp8_linear"]


class _Pages:
    """What attention gets from a `PagedCache`, in place of a dense tensor of keys or values."""

    def __init__(self, pool: Tensor, table: Tensor) -> None:
        self.pool, self.table = pool, table  # [pages, 1, Hkv, D] and [B, length]

    @classmethod
    def of(cls, x: "Tensor | _Pages") -> "_Pages":
        if isinstance(x, _Pages):
            return x
        B, heads, length, size = x.shape
        table = torch.arange(B * length, device=x.device, dtype=torch.int32).view(B, length)
        return cls(x.transpose(1, 2).reshape(B * length, 1, heads, size).contiguous(), table)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            'PagedCache: expected attn_implementation="sdm_ops", and a model that passes its '
            f"cached keys straight to attention, got a use of their .{name}"
        )


class _PagedLayer(CacheLayerMixin):
    """Pages hold one token each and never change, so that beams can share them."""

    is_sliding, is_croppable, supports_early_init = False, True, False
    keys: Tensor
    values: Tensor

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        given = (key_states, value_states)
        self.keys, self.values = (x.new_empty(0, 1, x.shape[1], x.shape[3]) for x in given)
        self.table = key_states.new_empty(len(key_states), 0, dtype=torch.int32)
        self.used, self.is_initialized = 0, True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        B, _heads, T, _size = key_states.shape
        if len(self.table) != B:
            raise ValueError(f"PagedCache: expected a batch of {len(self.table)}, got {B}")
        end = self.used + B * T
        if end > len(self.keys):
            more = (0, 0) * 3 + (0, end + end // 4 - len(self.keys))
            self.keys, self.values = F.pad(self.keys, more), F.pad(self.values, more)
        slots = torch.arange(self.used, end, device=self.keys.device, dtype=torch.int32)
        k, v = (x.detach().transpose(1, 2).flatten(0, 1) for x in (key_states, value_states))
        append_kv(self.keys, self.values, k, v, slots)
        self.table, self.used = torch.cat([self.table, slots.view(B, T)], 1), end
        return _Pages(self.keys, self.table), _Pages(self.values, self.table)

    def get_seq_length(self) -> int:
        return self.table.shape[1] if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.is_initialized = False

    def crop(self, tokens_to_remove: int) -> None:
        """Takes the count as a negative number, as transformers gives it."""
        if self.is_initialized and tokens_to_remove:
            self.table = self.table[:, :tokens_to_remove]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            self.table = self.table[indices.to(self.table.device)]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.table = self.table.repeat_interleave(repeats, 0)


class PagedCache(Cache):
    """A `past_key_values` for `attn_implementation="sdm_ops"`. It grows as it is filled."""

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=_PagedLayer)


class _Mask(NamedTuple):
    """What every layer of one forward needs in order to leave the padding out."""

    keys: Tensor  # [B, length]: each row's live columns, then its others
    seq_lens: Tensor
    queries: Tensor  # [B * T]: the live queries, then the others
    cu_seqlens_q: Tensor
    window_left: int


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    attention_mask: Tensor | None,
    allow_is_causal_skip: bool,
    config: Any,
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> _Mask:
    end = kv_offset + kv_length
    if isinstance(q_offset, Tensor) or q_offset + q_length != end:
        raise ValueError("sdm_ops attention: expected a PagedCache or a dynamic one, got a static")
    # transformers clears this flag for any mask that is more than causal, padded and windowed.
    if not allow_is_causal_skip or getattr(config, "attention_chunk_size", None):
        got = "a bidirectional, packed, chunked or custom one"
        raise ValueError(f"sdm_ops attention: expected a causal mask, got {got}")
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, end, dtype=torch.bool, device=device)
    if attention_mask.shape != (batch_size, end):
        shapes = f"{[batch_size, end]}, got {list(attention_mask.shape)}"
        raise ValueError(f"sdm_ops attention: expected attention_mask {shapes}")
    live, asking = attention_mask[:, kv_offset:], attention_mask[:, q_offset:]
    keys, queries = (x.argsort(descending=True, stable=True) for x in (live, asking.flatten()))
    offsets = F.pad(asking.sum(1).cumsum(0), (1, 0))
    return _Mask(keys, live.sum(1), queries, offsets, (local_size or 0) - 1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor | _Pages,
    value: Tensor | _Pages,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if not isinstance(mask := attention_mask, _Mask):
        raise ValueError("sdm_ops attention: expected a causal model, with a 2-D attention_mask")
    if dropout or position_bias is not None:
        got = "dropout: call model.eval()" if dropout else "a position bias"
        raise ValueError(f"sdm_ops attention: expected plain scores, got {got}")
    (B, heads, T, size), k, v = query.shape, _Pages.of(key), _Pages.of(value)
    keys, seq_lens, order, offsets = (x.to(query.device) for x in mask[:4])
    q = query.transpose(1, 2).reshape(B * T, heads, size)[order]
    out, _lse = paged_attention(
        q, k.pool, v.pool, k.table.gather(1, keys), seq_lens, cu_seqlens_q=offsets, max_seqlen_q=T,
        scale=scaling, window_left=mask.window_left, softcap=softcap or 0.0, sinks=s_aux,
    )  # fmt: skip
    return torch.empty_like(out).index_copy_(0, order, out).unflatten(0, (B, T)), None


AttentionInterface.register("sdm_ops", _attention)
AttentionMaskInterface.register("sdm_ops", _mask)


def use_fp8_linear(
    model: nn.Module, skip: Collection[str] = ("lm_head",), trainable: bool = False
) -> list[str]:
    """Swaps the model's `nn.Linear` layers for `FP8Linear`, in place. Returns their names.

    It leaves those named in `skip`, in full or by their last parts, and those whose sizes are not
    multiples of 16. Weights are quantised once, unless they are to stay `trainable`.
    """
    ends = tuple(f".{name}" for name in ([skip] if isinstance(skip, str) else skip))
    names = [
        name
        for name, layer in model.named_modules()
        if name and type(layer) is nn.Linear and not f".{name}".endswith(ends)
        if layer.in_features % 16 == layer.out_features % 16 == 0
    ]
    for name in names:
        old: Any = model.get_submodule(name)
        if trainable:
            new = FP8Linear(old.in_features, old.out_features, device="meta")
            new.weight, new.bias = old.weight, old.bias
        else:
            new = FP8Linear.from_quantized(*fp8_quantize(old.weight.detach(), 128), old.bias)
        model.set_submodule(name, new.train(old.training))
    return names
