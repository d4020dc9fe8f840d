"""Reads a forward's padding, positions and document boundaries, however they are given."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.packing import Packing
from ..hybrid.batch import Documents
from ..runtime.checks import error_message

_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")


def bad_input(name: str, expected: str, got: object) -> ValueError:
    return ValueError(error_message("SDMHybridModel", name, expected, got))


class Layout(NamedTuple):
    """How the tokens `[B, T]` of one forward are arranged."""

    packing: Packing
    position_ids: Tensor | None  # [B, T]
    # For each argument that can mark documents: whether it starts one at each packed token.
    marks: dict[str, Tensor]

    def documents(self) -> tuple[Documents, Tensor]:
        """For the training path. Also returns where each packed token's document starts."""
        starts = self.packing.row_starts()
        for marks in self.marks.values():
            starts = starts | marks
        offsets = self.packing.offsets_of(starts)
        tokens = torch.arange(len(starts), device=starts.device)
        # Each token of padding counts as its own start.
        first_tokens = offsets[starts.cumsum(0) - 1].where(tokens < offsets[-1], tokens)
        return Documents(offsets), first_tokens


def _per_token(name: str, given: Tensor, B: int, T: int) -> Tensor:
    if given.shape != (B, T) and given.shape != (1, T):
        raise bad_input(name, f"of shape {[B, T]}", list(given.shape))
    return given.expand(B, T)


def _marks_of_offsets(name: str, offsets: Tensor, packing: Packing) -> Tensor:
    """The offsets count the live tokens of all rows, as in FlashAttention."""
    if offsets.is_floating_point() or offsets.dim() != 1:
        raise bad_input(name, "to be a vector of integers", f"{offsets.dtype} {[*offsets.shape]}")
    return packing.marks_of(offsets)


def has_layout(attention_mask: Any, position_ids: Any, others: Mapping[str, Any]) -> bool:
    """Without one, each row is a single document that starts at position 0."""
    given = attention_mask, position_ids, *(others.get(name) for name in ("seq_idx", *_OFFSETS))
    return any(x is not None for x in given)


def require_whole_rows(attention_mask: Any, position_ids: Any, others: Mapping[str, Any]) -> None:
    """A state continues one document in each row, and knows its positions."""
    for name, given in {**others, "position_ids": position_ids}.items():
        if name in ("position_ids", "seq_idx", *_OFFSETS) and given is not None:
            raise bad_input(name, "to be unset with a state, whose rows are documents", "one")
    if attention_mask is not None and (attention_mask != 1).any():
        raise bad_input("attention_mask", "of ones with a state", "padding or documents")


def read_layout(
    x: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    others: Mapping[str, Any],
    past: int,
) -> Layout:
    """`past` is the number of columns of `attention_mask` that a cache holds already."""
    B, T, _ = x.shape
    if attention_mask is None:
        live = torch.ones(B, T, dtype=torch.bool, device=x.device)
    elif attention_mask.shape != (B, past + T):
        raise bad_input("attention_mask", f"of shape {[B, past + T]}", list(attention_mask.shape))
    else:
        live = attention_mask[:, past:] != 0
    packing, marks = Packing.of(live), {}
    if attention_mask is not None and attention_mask.dtype != torch.bool:
        marks["attention_mask"] = packing.changes(attention_mask[:, past:])
    if position_ids is not None:
        position_ids = _per_token("position_ids", position_ids, B, T)
        marks["position_ids"] = packing.restarts(position_ids)
    if (seq_idx := others.get("seq_idx")) is not None:
        marks["seq_idx"] = packing.changes(_per_token("seq_idx", seq_idx, B, T))
    for name in _OFFSETS:
        if (offsets := others.get(name)) is not None:
            marks[name] = _marks_of_offsets(name, torch.as_tensor(offsets), packing)
    return Layout(packing, position_ids, marks)


def require_one_document(
    layout: Layout, attention_mask: Tensor | None, next_positions: Tensor | None
) -> None:
    """A cache continues one document in each row. This synchronises once."""
    live, faults = layout.packing.live, {}
    if live.shape[1] > 1:
        within_rows = ~layout.packing.row_starts()
        faults = {name: (marks & within_rows).any() for name, marks in layout.marks.items()}
    if next_positions is not None and layout.position_ids is not None:
        goes_back = (live & (layout.position_ids < next_positions[:, None])).any()
        faults["position_ids"] = goes_back | faults.get("position_ids", False)
    is_numbered = "attention_mask" in layout.marks
    if next_positions is not None and attention_mask is not None and is_numbered:
        past, new = attention_mask.tensor_split([-live.shape[1]], 1)
        last = past.amax(1, keepdim=True)  # the numbers of documents rise
        moves_on = (live & (new != last) & (last != 0)).any()
        faults["attention_mask"] = moves_on | faults.get("attention_mask", False)
    found = torch.stack(list(faults.values())).tolist() if faults else []
    for name, is_found in zip(faults, found, strict=True):
        if is_found:
            raise bad_input(name, "of one document a row with a cache", "packed ones")
