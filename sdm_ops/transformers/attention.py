"""The function of `attn_implementation="sdm_ops"`. It gives stock's result, or refuses."""

from typing import Any

from torch import Tensor, nn

from ..attention.ops import paged_attention
from ..runtime.autograd import without_gradient
from .mask import Mask, refuse
from .pages import pools_and_table

_HARMLESS = {"position_ids", "inputs_embeds"}  # which models pass on to every layer


def _check_call(query: Tensor, key: Tensor, mask: Mask, others: dict[str, Any]) -> None:
    """Stock attention would find a model's own choice of keys in a dense mask, which we lack."""
    (B, _, T, _), (rows, length) = query.shape, mask.live.shape
    if key.shape[2] != length or rows * mask.query_count != B * T:
        refuse("one key and one query for each token", "a model that compresses or adds keys")
    offsets, documents = others.get("cu_seq_lens_q"), others.get("seq_idx")
    if offsets is not None and len(offsets) > B + 1:
        refuse("one document in each row", "packed ones, by cu_seq_lens_q")
    if documents is not None and (documents != documents[:, :1]).any():
        refuse("one document in each row", "packed ones, by seq_idx")
    for name, x in others.items():
        if isinstance(x, Tensor) and x.dim() > 2 and name not in _HARMLESS:
            refuse("plain scores over all the keys", f"a model that selects or biases by {name}")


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
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(mask := attention_mask, Mask):
        refuse("a causal model, with a 2-D attention_mask", "another mask or none")
    if dropout:
        refuse("plain scores", "dropout: call model.eval()")
    if others.get("position_bias") is not None:
        refuse("plain scores", "a position bias")
    _check_call(query, key, mask, others)

    B, heads, T, size = query.shape
    k_pool, v_pool, table = pools_and_table(key, value, T, mask.span)
    q = query.transpose(1, 2).reshape(B * T, heads, size)
    out = q.new_empty(B * T, heads, v_pool.shape[3])
    for group in mask.groups():
        queries, rows, keys, seq_lens, offsets, longest = group.to(q.device)
        out[queries], _lse = paged_attention(
            q[queries], k_pool, v_pool, table[rows, keys], seq_lens, cu_seqlens_q=offsets,
            max_seqlen_q=longest, scale=scaling, window_left=(mask.window or 0) - 1,
            softcap=softcap or 0.0, sinks=s_aux,
        )  # fmt: skip
    # A cache's pages carry no history, so the op alone would not know that these need a gradient.
    out = without_gradient("paged_attention", out.detach, [out, key, value])
    return out.view(B, T, heads, -1), None
