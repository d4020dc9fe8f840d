"""The mask of `attn_implementation="sdm_ops"`: lists of the keys that the queries see."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from .refusal import Refusal

_MAX_LISTED_KEYS = 2**24  # at once, where each query has a list of its own


def refuse(expected: str, got: str) -> NoReturn:
    raise Refusal(f"sdm_ops attention: expected {expected}, got {got}")


def _refuse_own_masking(*_: Any, **__: Any) -> NoReturn:
    refuse("a model that leaves masking to its attention function", "one that reads the mask")


class Group(NamedTuple):
    """Some queries, as the requests of one call of `paged_attention`."""

    queries: Tensor  # their places among all `B * T`, with the live ones first
    rows: Tensor  # [N, 1]: each request's row of the batch
    keys: Tensor  # [N, most]: each request's columns, and then others
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int

    def to(self, device: torch.device) -> "Group":
        return Group._make(x.to(device) if isinstance(x, Tensor) else x for x in self)


def _live_first(live: Tensor) -> Tensor:
    return live.argsort(descending=True, stable=True)


@dataclasses.dataclass(frozen=True)
class Mask:
    """All layers with the same window share one, and so share its lists."""

    live: Tensor  # [B, length]: the keys that any query may see
    query_count: int  # the queries are the last columns
    window: int | None  # in columns, padding included, as stock attention counts it
    has_gaps: bool  # whether padding lies between live keys, where a window must count it
    span: int | None  # the most earlier columns that this kind of layer ever reads, plus one
    is_whole: bool  # whether every key is live, as far as the host knows
    starts: Tensor | None  # [B, length]: the keys that start a packed document

    __getattr__ = __torch_function__ = _refuse_own_masking
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_own_masking
    __eq__ = __lt__ = __gt__ = __invert__ = _refuse_own_masking

    def __getitem__(self, index: Any) -> "Mask | Tensor":
        """Gemma 4 keeps only the last queries, for the layers that share earlier layers' keys.

        In some releases, a model that selects its keys asks for the one head's whole mask.
        """
        whole = slice(None)
        is_plain = type(index) is tuple and all(type(x) in (int, slice) for x in index)
        if is_plain and index == (whole, 0, whole, whole):
            return self.dense()
        if is_plain and len(index) == 4 and all(type(x) is slice for x in index):
            batch, heads, queries, keys = index
            if batch == heads == keys == whole and queries == slice(queries.start, None):
                count = len(range(*queries.indices(self.query_count)))
                return dataclasses.replace(self, query_count=count)
        _refuse_own_masking()

    def dense(self) -> Tensor:
        """`[B, query_count, length]`: whether each query sees each key."""
        columns = torch.arange(self.live.shape[1], device=self.live.device)
        distances = columns[-self.query_count :, None] - columns
        seen = self.live[:, None] & (distances >= 0) & (distances < (self.window or len(columns)))
        if self.starts is None:
            return seen
        documents = self.starts.cumsum(1)
        return seen & (documents[:, -self.query_count :, None] == documents[:, None])

    def groups(self) -> Iterator[Group]:
        return self._each_query_alone() if self.has_gaps else iter([self._each_row])

    @functools.cached_property
    def _each_row(self) -> Group:
        asking = self.live[:, -self.query_count :]
        rows = torch.arange(len(asking), device=asking.device)[:, None]
        offsets = F.pad(asking.sum(1).cumsum(0), (1, 0))
        keys, queries = _live_first(self.live), _live_first(asking.flatten())
        return Group(queries, rows, keys, self.live.sum(1), offsets, self.query_count)

    def _each_query_alone(self) -> Iterator[Group]:
        """The kernel's window counts live keys, and across a gap each query sees another number."""
        assert self.window is not None
        (B, length), T, device = self.live.shape, self.query_count, self.live.device
        back = torch.arange(1 - min(self.window, length), 1, device=device)
        for queries in torch.arange(B * T, device=device).split(_MAX_LISTED_KEYS // len(back) + 1):
            rows, columns = queries[:, None] // T, queries[:, None] % T + length - T + back
            seen = self.live[rows, columns.clamp(min=0)] & (columns >= 0)
            keys = columns.clamp(min=0).gather(1, _live_first(seen))
            yield Group(queries, rows, keys, seen.sum(1) * seen[:, -1], None, 1)


def _window_of_cache(config: Any) -> int | None:
    """transformers' own cache forgets the keys outside this window, whatever the mask says."""
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    return getattr(config, "sliding_window", None) if kinds == {"sliding_attention"} else None


def _document_starts(
    sees: Callable[..., Tensor], B: int, length: int, device: torch.device
) -> Tensor:
    """transformers gives packed documents only as a function of a query and a key."""
    rows, later = torch.arange(B, device=device)[:, None], torch.arange(1, length, device=device)
    head, later = rows.new_zeros(()), later.expand(B, -1)
    if sees(rows, head, later - 1, later).any():
        refuse("a causal mask", "one by which some queries see later keys")
    return F.pad(~sees(rows, head, later, later - 1).expand_as(later), (1, 0))


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    attention_mask: Tensor | None,
    allow_is_causal_skip: bool,
    config: Any,
    device: torch.device,
    mask_function: Callable[..., Tensor],
    use_vmap: bool = False,
    local_size: int | None = None,
    **_: Any,
) -> Mask:
    # A cache's length is a tensor once drafts have been cropped from it.
    q_offset, kv_offset, end = int(q_offset), int(kv_offset), int(kv_offset + kv_length)
    if q_offset + q_length != end:
        refuse("a PagedCache or a dynamic one", "a static cache, or keys that are not the tokens'")
    # transformers clears this flag for any mask that is more than causal, padded and windowed.
    is_usual = allow_is_causal_skip or mask_function is causal_mask_function
    is_whole = attention_mask is None and q_offset == 0
    may_be_packed = is_whole and not use_vmap
    if not (is_usual or may_be_packed) or getattr(config, "attention_chunk_size", None):
        refuse("a causal mask", "a bidirectional, chunked or custom one")
    starts = None if is_usual else _document_starts(mask_function, batch_size, end, device)
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, end, dtype=torch.bool, device=device)
    if attention_mask.shape != (batch_size, end):
        refuse(f"attention_mask {[batch_size, end]}", str(list(attention_mask.shape)))
    live, span = attention_mask[:, kv_offset:] != 0, local_size or _window_of_cache(config)
    if span:
        live = live & (torch.arange(kv_offset, end, device=device) > q_offset - span)
    has_gaps = False
    # A single query's keys are all in its window by now.
    if local_size and q_length > 1 and not is_whole:
        runs = (live[:, 1:] > live[:, :-1]).sum(1) + live[:, 0]
        has_gaps = bool((runs > 1).any())
    return Mask(live, q_length, local_size, has_gaps, span, is_whole, starts)
