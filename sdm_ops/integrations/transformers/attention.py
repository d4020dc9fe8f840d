"""Registers `attn_implementation="sdm_ops"`. It gives stock's result, or refuses."""

import dataclasses
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ...attention.ops import paged_attention
from .cache import pools_and_table
from .refusal import Refusal

_HARMLESS = {"position_ids", "inputs_embeds"}  # which models pass on to every layer


def _refuse(expected: str, got: str) -> NoReturn:
    raise Refusal(f"sdm_ops attention: expected {expected}, got {got}")


def _refuse_own_masking(*_: Any, **__: Any) -> NoReturn:
    _refuse("a model that leaves masking to its attention function", "one that reads the mask")


@dataclasses.dataclass(frozen=True)
class _Mask:
    """What every layer of one forward needs in order to leave the padding out."""

    keys: Tensor  # [B, length]: each row's live columns, then its others
    seq_lens: Tensor
    queries: Tensor  # [B * T]: the live queries, then the others
    cu_seqlens_q: Tensor
    window_left: int

    __getattr__ = __getitem__ = __torch_function__ = _refuse_own_masking
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_own_masking
    __eq__ = __lt__ = __gt__ = __invert__ = _refuse_own_masking


def _window_of_cache(config: Any) -> int | None:
    """transformers' own cache forgets the keys outside this window, whatever the mask says."""
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    return getattr(config, "sliding_window", None) if kinds == {"sliding_attention"} else None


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
    # A cache's length is a tensor once drafts have been cropped from it.
    q_offset, kv_offset, end = int(q_offset), int(kv_offset), int(kv_offset + kv_length)
    if q_offset + q_length != end:
        _refuse("a PagedCache or a dynamic one", "a static cache, or keys that are not the tokens'")
    # transformers clears this flag for any mask that is more than causal, padded and windowed.
    if not allow_is_causal_skip or getattr(config, "attention_chunk_size", None):
        _refuse("a causal mask", "a bidirectional, packed, chunked or custom one")
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, end, dtype=torch.bool, device=device)
    if attention_mask.shape != (batch_size, end):
        _refuse(f"attention_mask {[batch_size, end]}", str(list(attention_mask.shape)))
    live, asking = attention_mask[:, kv_offset:], attention_mask[:, q_offset:]
    if not local_size and (window := _window_of_cache(config)):
        live = live & (torch.arange(kv_offset, end, device=device) > q_offset - window)
    keys, queries = (x.argsort(descending=True, stable=True) for x in (live, asking.flatten()))
    offsets = F.pad(asking.sum(1).cumsum(0), (1, 0))
    return _Mask(keys, live.sum(1), queries, offsets, (local_size or 0) - 1)


def _check_call(query: Tensor, key: Tensor, mask: _Mask, others: dict[str, Any]) -> None:
    """Stock attention would find a model's own choice of keys in a dense mask, which we lack."""
    (B, _, T, _), length = query.shape, mask.keys.shape[1]
    if key.shape[2] != length or len(mask.queries) != B * T:
        _refuse("one key and one query for each token", "a model that compresses or adds keys")
    for name, x in others.items():
        if isinstance(x, Tensor) and x.dim() > 2 and name not in _HARMLESS:
            _refuse("plain scores over all the keys", f"a model that selects or biases by {name}")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(mask := attention_mask, _Mask):
        _refuse("a causal model, with a 2-D attention_mask", "another mask or none")
    if dropout:
        _refuse("plain scores", "dropout: call model.eval()")
    if others.get("position_bias") is not None:
        _refuse("plain scores", "a position bias")
    _check_call(query, key, mask, others)

    B, heads, T, size = query.shape
    k_pool, v_pool, table = pools_and_table(key, value)
    given = (mask.keys, mask.seq_lens, mask.queries, mask.cu_seqlens_q)
    keys, seq_lens, order, offsets = (x.to(query.device) for x in given)
    q = query.transpose(1, 2).reshape(B * T, heads, size)[order]
    out, _lse = paged_attention(
        q, k_pool, v_pool, table.gather(1, keys), seq_lens, cu_seqlens_q=offsets, max_seqlen_q=T,
        scale=scaling, window_left=mask.window_left, softcap=softcap or 0.0, sinks=s_aux,
    )  # fmt: skip
    return torch.empty_like(out).index_copy_(0, order, out).view(B, T, heads, -1), None


AttentionInterface.register("sdm_ops", _attention)
AttentionMaskInterface.register("sdm_ops", _mask)
