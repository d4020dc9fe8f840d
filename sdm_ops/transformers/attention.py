"""The function of `attn_implementation="sdm_ops"`. It gives stock's result, or refuses."""

from typing import Any

import torch
from torch import Tensor, nn

from ..attention.ops import paged_attention, topk_attention
from ..runtime.autograd import without_gradient
from .mask import Mask, refuse
from .pages import Pages, pools_and_table
from .training import attend_whole_rows

_HARMLESS = {"position_ids", "inputs_embeds"}  # which models pass on to every layer
_MARKS_OF_DOCUMENTS = "cu_seq_lens_q", "seq_idx"


def _check_scores(dropout: float, others: dict[str, Any]) -> None:
    if dropout:
        refuse("plain scores", "dropout: call model.eval(), or set the attention's dropout to 0")
    if others.get("position_bias") is not None:
        refuse("plain scores", "a position bias")
    for name, x in others.items():
        if isinstance(x, Tensor) and x.dim() > 2 and name not in _HARMLESS:
            refuse("plain scores over all the keys", f"a model that selects or biases by {name}")


def _require_one_document(B: int, others: dict[str, Any]) -> None:
    offsets, documents = map(others.get, _MARKS_OF_DOCUMENTS)
    if offsets is not None and len(offsets) > B + 1:
        refuse("one document in each row of a cache", "packed ones, by cu_seq_lens_q")
    if documents is not None and (documents != documents[:, :1]).any():
        refuse("one document in each row of a cache", "packed ones, by seq_idx")


def _by_token(query: Tensor) -> Tensor:
    return query.transpose(1, 2).flatten(0, 1)


def _attend_to_cache(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, **options: Any
) -> Tensor:
    k_pool, v_pool, table = pools_and_table(key, value, query.shape[2], mask.span)
    q = _by_token(query)
    out = q.new_empty(*q.shape[:2], v_pool.shape[3])
    for group in mask.groups():
        queries, rows, keys, seq_lens, offsets, longest = group.to(q.device)
        out[queries], _lse = paged_attention(
            q[queries], k_pool, v_pool, table[rows, keys], seq_lens, cu_seqlens_q=offsets,
            max_seqlen_q=longest, **options,
        )  # fmt: skip
    # A cache's pages carry no history, so the op alone would not know that these need a gradient.
    return without_gradient("paged_attention", out.detach, [out, key, value])


def _attend_to_chosen(
    query: Tensor, key: Tensor, value: Tensor, mask: object, indices: Tensor, **options: Any
) -> Tensor:
    """`indices [B, T, n]` are columns of the keys. Any that the mask hides is left out."""
    (B, _, T, _), length = query.shape, key.shape[2]
    if indices.shape[:-1] != (B, T):
        refuse("one list of keys for each query", f"indices of shape {list(indices.shape)}")
    columns, is_chosen = indices.long().clamp(min=0), indices >= 0
    if isinstance(mask, Mask):
        is_chosen &= mask.dense().to(query.device).gather(2, columns)
    elif isinstance(mask, Tensor) and mask.shape == (B, 1, T, length):
        given = mask[:, 0].gather(2, columns)
        is_chosen &= given if given.dtype == torch.bool else given == 0
    elif mask is not None:
        refuse("a mask of the chosen keys", "another one")
    k_pool, v_pool, table = pools_and_table(key, value, T, None)
    slots = table.gather(1, columns.flatten(1)).view_as(columns).where(is_chosen, -1)
    out, _ = topk_attention(_by_token(query), k_pool, v_pool, slots.flatten(0, 1), **options)
    return without_gradient("topk_attention", out.detach, [out, key, value])


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _check_scores(dropout, others)
    (B, heads, T, size), length = query.shape, key.shape[2]
    options: dict[str, Any] = dict(scale=size**-0.5 if scaling is None else scaling, sinks=s_aux)
    if indices is not None:
        if softcap:
            refuse("plain scores over chosen keys", "a softcap")
        if isinstance(attention_mask, Mask):  # whose indexer has not seen these marks
            _require_one_document(B, others)
        out = _attend_to_chosen(query, key, value, attention_mask, indices, **options)
        return out.view(B, T, heads, -1), None

    if not isinstance(mask := attention_mask, Mask):
        refuse("a causal model, with a 2-D attention_mask", "another mask or none")
    if length != mask.live.shape[1] or len(mask.live) * mask.query_count != B * T:
        refuse("one key and one query for each token", "a model that compresses or adds keys")
    options |= dict(window_left=(mask.window or 0) - 1, softcap=softcap or 0.0)
    if isinstance(key, Pages) or length > T:
        _require_one_document(B, others)
        others = {}
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    needs_rows = trains or length == T or mask.starts is not None
    if needs_rows and not isinstance(key, Pages):
        return attend_whole_rows(query, key, value, mask, others, **options), None
    return _attend_to_cache(query, key, value, mask, **options).view(B, T, heads, -1), None
