"""Attention over whole rows of keys, padded or packed, with gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.varlen.ops import varlen_attention
from ..common.packing import Packing
from .mask import Mask

_EXTRA_COLUMNS = 8  # since a head's size is a multiple of that
_HIDING = 2.0**15  # whose square takes a key's weight to 0, and which float16 holds

# What a query of padding gives. With 0, a model that divides by a hidden state's norm, as Gemma 3n
# does, would get NaN in its weights' gradients.
_AT_PADDING = 2.0**-4


def _packed_starts(mask: Mask, others: dict[str, Any]) -> Tensor | None:
    """`[B, length]`: where documents start, if anything may mark some."""
    marks = [] if mask.starts is None else [mask.starts]
    offsets, numbers = others.get("cu_seq_lens_q"), others.get("seq_idx")
    if offsets is not None or numbers is not None:
        packing = Packing.of(mask.live)
        packed = [] if offsets is None else [packing.marks_of(offsets)]
        if numbers is not None:
            packed.append(packing.changes(numbers.to(mask.live.device).expand_as(mask.live)))
        marks += [packing.unpack(x[None]) for x in packed]
    return torch.stack(marks).any(0) if marks else None


def _attend_kept(
    q: Tensor, k: Tensor, v: Tensor, kept: Tensor, starts: Tensor | None, **options: Any
) -> Tensor:
    """The tokens that are not `kept` take no part, and give zeros."""
    packing = Packing.of(kept)
    marks = packing.row_starts()
    if starts is not None:
        marks = marks | packing.pack(starts)[0]
    packed = packing.pack(q), packing.pack(k), packing.pack(v)
    return packing.unpack(varlen_attention(*packed, packing.offsets_of(marks), **options)[0])


def _attend_across_gaps(
    q: Tensor, k: Tensor, v: Tensor, live: Tensor, starts: Tensor | None, **options: Any
) -> Tensor:
    """A window counts padding, so the padding must stay where it is, and be hidden.

    One more column gives it a huge negative score. Under a softcap it still has some weight, which
    one more column of the values finds, and which is then divided out.
    """
    is_live = live[..., None, None]
    q, k, v = (F.pad(x.where(is_live, 0), (0, _EXTRA_COLUMNS)) for x in (q, k, v))
    is_padding = ~live[..., None]
    q[..., -1], k[..., -1], v[..., -1] = _HIDING, -_HIDING * is_padding, is_padding
    out = _attend_kept(q, k, v, torch.ones_like(live), starts, **options)
    return out[..., :-_EXTRA_COLUMNS] / (1 - out[..., -1:]).where(is_live, 1)


def attend_whole_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, others: dict[str, Any], **options: Any
) -> Tensor:
    """From `[B, heads, tokens, size]` to `[B, T, heads, size]`. The queries are the last tokens."""
    T, length, device = query.shape[2], key.shape[2], query.device
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    q = F.pad(q, (0, 0, 0, 0, length - T, 0)) if length > T else q
    starts = _packed_starts(mask, others)
    if mask.is_whole and starts is None:
        out, _ = varlen_attention(q, k, v, **options)
    else:
        attend = _attend_across_gaps if mask.has_gaps else _attend_kept
        starts = None if starts is None else starts.to(device)
        live = mask.live.to(device)
        out = attend(q, k, v, live, starts, **options).where(live[..., None, None], _AT_PADDING)
    return out[:, length - T :].contiguous()
