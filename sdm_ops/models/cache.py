"""`SDMHybridCache`: the pages and the banks of one batch, while it generates."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from ..hybrid.architecture import Architecture
from ..hybrid.layers import HybridLayer
from ..hybrid.packing import Packing
from ..hybrid.serving import Batch, ServingMixer, State, new_states


class Prompt(NamedTuple):
    """A forward's inputs, each `[B, T, ...]`."""

    embeddings: Tensor
    live: Tensor
    position_ids: Tensor | None


def _grown(x: Tensor, dim: int, size: int) -> Tensor:
    """With room for `size` along `dim`. It grows by half, so most steps keep their shapes."""
    if size <= x.shape[dim]:
        return x
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, size + size // 2 - x.shape[dim]))


class SDMHybridCache(Cache):
    """The `past_key_values` of a hybrid. `generate` makes one, and so does a forward in eval mode.

    Its pages hold one token each, so beams share their prefix, and padding is never read. Each row
    of the batch has a bank in each memory layer. A bank cannot forget, so it cannot be cropped.

    Args:
        prompt: For the model's own use.

    Example:
        >>> SDMHybridCache().get_seq_length()
        0
    """

    def __init__(self, prompt: Prompt | None = None) -> None:
        super().__init__(layers=[])
        self.reset()
        # A forward that was given no cache ran as training does. Most are never continued, so its
        # banks are made, and its tokens run again, only when one is.
        self.prompt = prompt

    def reset(self) -> None:
        """Forgets everything."""
        self.prompt = None
        self._states: list[State] = []
        self._columns = 0  # of the batch, padding included
        self._used_slots = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens of each row, padding included."""
        return self._columns if self.prompt is None else self.prompt.live.shape[1]

    def _start(self, layers: Sequence[HybridLayer], architecture: Architecture, x: Tensor) -> None:
        if torch.is_autocast_enabled(x.device.type):
            x = x.new_empty(len(x), dtype=torch.get_autocast_dtype(x.device.type))
        self._states = new_states(layers, architecture, x, len(x), pages=0, page_size=1)
        self._lengths = x.new_zeros(len(x), dtype=torch.int64)
        self._page_table = x.new_zeros(len(x), 0, dtype=torch.int64)

    def _extend(
        self, layers: Sequence[HybridLayer], architecture: Architecture, x: Tensor, packing: Packing
    ) -> tuple[list[ServingMixer], Tensor]:
        """Makes room for `x [B, T, .]`. Returns each layer's mixer, and the tokens' positions."""
        if not self._states:
            self._start(layers, architecture, x)
        B, T = packing.live.shape
        if len(self._lengths) != B:
            raise ValueError(f"SDMHybridCache: expected a batch of {len(self._lengths)}, got {B}")
        slots = torch.arange(B * T, device=x.device).view(B, T) + self._used_slots
        self._used_slots += B * T
        self._columns += T
        self._states = [
            tuple(_grown(cache, 0, self._used_slots) for cache in state)
            if len(state) == 2
            else state
            for state in self._states
        ]
        positions = self._lengths[:, None] + packing.positions()
        self._lengths = self._lengths + packing.live.sum(1)
        # Padding goes to a column past every row's length.
        self._page_table = _grown(self._page_table, 1, self._columns + 1)
        self._page_table.scatter_(1, positions.where(packing.live, self._columns), slots)
        batch = Batch(
            rows=torch.arange(B, device=x.device),
            page_table=self._page_table,
            seq_lens=self._lengths,
            cu_seqlens=packing.row_offsets(),
            max_seqlen=T,
            slots=packing.pack(slots)[0],
            window=architecture.sliding_window,
        )
        return [ServingMixer(batch, state) for state in self._states], positions

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keeps these rows, in this order. A row may be named more than once."""
        if self.prompt is not None:
            self.prompt = Prompt._make(x if x is None else x[indices] for x in self.prompt)
        elif self._states:
            self._lengths, self._page_table = self._lengths[indices], self._page_table[indices]
            for i, state in enumerate(self._states):  # one at a time, since pools are large
                self._states[i] = (state[0][indices],) if len(state) == 1 else state

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeats each row."""
        if self.get_seq_length():
            rows = len(self._lengths if self.prompt is None else self.prompt.live)
            self.batch_select_indices(torch.arange(rows).repeat_interleave(repeats))

    def crop(self, *_: Any, **__: Any) -> NoReturn:
        """Always raises a `ValueError`."""
        raise ValueError("SDMHybridCache: cannot crop, since a bank cannot take back its writes")
