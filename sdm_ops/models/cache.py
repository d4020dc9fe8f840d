"""`SDMHybridCache`: the states of a model's layers for one batch, while it generates."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from .. import stored
from ..attention.growing import PageTable
from ..common.packing import Packing
from ..hybrid.batch import Drafts, Paging, Requests, Window
from ..hybrid.decoder import Decoder
from ..hybrid.kinds.kind import State

__getattr__ = stored.names_that_left(__name__)


class _Held(NamedTuple):
    """The last columns of a cache, which `crop` can still take back."""

    live: Tensor  # [B, columns]
    next_positions: Tensor  # [B, columns]: the cache's, before each
    is_settled: bool = False  # whether a crop has followed them, so the next forward accepts them


class SDMHybridCache(Cache):
    """The `past_key_values` of a hybrid. `generate` makes one, and so does a forward in eval mode.

    Its pages hold one token each, so beams share their prefix, and pages that have left a sliding
    window are freed. Each memory layer has a `CompactPool`, which grows as its rows write. A bank
    cannot take back a write, so `crop` works only after `activate_past_recording`.

    Example:
        >>> SDMHybridCache().get_seq_length()
        0
    """

    _lengths: Tensor  # [B]: the tokens that each row holds, without padding
    is_recording = False
    _held: _Held | None = None

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        stored.upgrade_hybrid_cache(self)

    def reset(self) -> None:
        """Forgets everything."""
        self.states: list[State] = []  # one for each mixer
        self.next_positions: Tensor | None = None  # [B]
        self.is_being_written = False
        self._tables: dict[Window, PageTable] = {}
        self._columns = 0  # of the batch, padding included
        self._held, self.is_recording = None, False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens of each row, padding included."""
        return self._columns

    def check(self, decoder: Decoder, rows: int) -> None:
        """Raises unless this model can go on from here with a batch of `rows`."""
        if self.is_being_written:
            raise ValueError("SDMHybridCache: a forward failed while writing it. Call reset().")
        if not self._columns:
            return
        if len(self._lengths) != rows:
            raise ValueError(
                f"SDMHybridCache: expected a batch of {len(self._lengths)}, got {rows}"
            )
        if list(self._tables) != decoder.architecture.windows():
            raise ValueError("SDMHybridCache: it was filled with another sliding_window")

    def extend(
        self, decoder: Decoder, packing: Packing, positions: Tensor, kept: Tensor | None = None
    ) -> Requests:
        """Makes room for tokens at `positions [B, T]`, which the layers must then store.

        `kept [B, T]` marks the last document of each row, where a row may hold several.
        """
        (B, T), device = positions.shape, positions.device
        if not self._columns:
            self.states = decoder.new_states()
            self._tables = {w: PageTable(B, device) for w in decoder.architecture.windows()}
            self._lengths = self.next_positions = positions.new_zeros(B, dtype=torch.int64)
        assert self.next_positions is not None
        stored_tokens = packing.live if kept is None else kept
        counts = stored_tokens.sum(1)
        self._columns, self.is_being_written = self._columns + T, True
        # Padding goes to a column past every row's length.
        columns = (self._lengths[:, None] + stored_tokens.cumsum(1) - 1).where(
            stored_tokens, self._columns
        )
        drafts, paging = self._hold(packing, positions), {}
        earlier_drafts = 0 if drafts.held is None else drafts.held.live.shape[1] - T
        for window, table in self._tables.items():
            resize = table.make_room(T, self._lengths, window and window - 1 + earlier_drafts)
            slots = table.assign(columns, self._columns + 1).where(stored_tokens, -1)
            paging[window] = Paging(table.pages, packing.pack(slots)[0], resize)
        self._lengths = self._lengths + counts
        following = (positions + 1).where(stored_tokens, 0).amax(1)
        self.next_positions = self.next_positions.maximum(following)

        rows, offsets = torch.arange(B, device=device), packing.row_offsets()
        if kept is not None:  # the earlier documents of each row become a request of padding
            rows = torch.stack([torch.full_like(rows, -1), rows], 1).flatten()
            offsets = F.pad(torch.stack([offsets[1:] - counts, offsets[1:]], 1).flatten(), (1, 0))
        return Requests(rows, self._lengths, offsets, T, paging, B, drafts)

    def _hold(self, packing: Packing, positions: Tensor) -> Drafts:
        """Accepts the drafts that are settled, and holds the new tokens if it is recording."""
        held, accepted = self._held, None
        if held is not None and (held.is_settled or not self.is_recording):
            accepted, held = Packing.of(held.live), None
        if not self.is_recording:
            self._held = None
            return Drafts(accepted, None, None)
        assert self.next_positions is not None
        following = (positions[:, :-1] + 1).where(packing.live[:, :-1], 0)
        before = torch.cat([self.next_positions[:, None], following], 1).cummax(1).values
        live = packing.live
        if held is not None:
            live, before = (
                torch.cat([held.live, live], 1),
                torch.cat([held.next_positions, before], 1),
            )
        self._held = _Held(live, before)
        return Drafts(accepted, packing, Packing.of(live))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keeps these rows, in this order. A row may be named more than once."""
        if self.next_positions is None:
            return
        indices = torch.as_tensor(indices, device=self._lengths.device)
        self._lengths, self.next_positions = self._lengths[indices], self.next_positions[indices]
        if self._held is not None:
            live, before, is_settled = self._held
            self._held = _Held(live[indices], before[indices], is_settled)
        parts: list[PageTable | State] = [*self._tables.values(), *self.states]
        for part in parts:
            part.select_rows(indices)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeats each row."""
        if self._columns:
            self.batch_select_indices(torch.arange(len(self._lengths)).repeat_interleave(repeats))

    def activate_past_recording(self, **_: Any) -> None:
        """Holds back the tokens of the next forwards as drafts, until `crop` settles them.

        Assisted generation calls this. Setting `is_recording` to False ends it.
        """
        self.is_recording = True

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` columns, and settles the drafts before them.

        Raises:
            ValueError: For a positive number, or for more columns than are held as drafts.
        """
        count, held = -int(tokens_to_remove), self._held
        columns = 0 if held is None else held.live.shape[1]
        if not 0 <= count <= columns:
            raise ValueError(
                f"SDMHybridCache: expected to crop from 0 to -{columns} tokens, got {-count}. A "
                "bank can take back only those since activate_past_recording() or the last crop."
            )
        if count and not all(state.takes_drafts for state in self.states):
            raise ValueError("SDMHybridCache: cannot crop, since a kind of layer takes no drafts")
        if held is None:
            return
        kept = columns - count
        if count:
            self._lengths = self._lengths - held.live[:, kept:].sum(1)
            self._columns, self.next_positions = self._columns - count, held.next_positions[:, kept]
        self._held = _Held(held.live[:, :kept], held.next_positions[:, :kept], is_settled=True)
        if not self._columns:  # the next forward makes new states
            self._held = None
