"""What the states of the recurrent kinds share. None can undo a write, so drafts are held aside."""

import abc
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...common.packing import Packing
from ..batch import Batch, Requests


def mapped(function: Any, tokens: Any, *others: Any) -> Any:
    """`tokens` is a kind's named tuple of tensors `[B, T, ...]`."""
    return tokens._make(map(function, tokens, *others))


def by_request(batch: Batch, x: Any) -> Any:
    """Where each token of `x [1, T, ...]` is a request, it takes a row of the batch."""
    is_one_each = batch.requests is not None and batch.requests.cu_seqlens is None
    return x.transpose(0, 1) if is_one_each and x is not None else x


class RecurrentState(abc.ABC):
    """A subclass keeps a pool with one row for each request."""

    takes_drafts: ClassVar[bool] = True
    drafts: Any = None  # the tokens that are held, as [B, columns, ...]

    @abc.abstractmethod
    def _ready(self, layer: Any, requests: Requests) -> None:
        """Makes the pool, unless a server has."""

    @abc.abstractmethod
    def _step(
        self, layer: Any, tokens: Any, rows: Tensor, offsets: Any, longest: int, writes: bool
    ) -> Tensor:
        """The layer's readings for these tokens."""

    def _write(self, layer: Any, tokens: Any, rows: Tensor, offsets: Any, longest: int) -> None:
        self._step(layer, tokens, rows, offsets, longest, writes=True)

    def select_rows(self, indices: Tensor) -> None:
        if self.drafts is not None:
            self.drafts = mapped(lambda x: x[indices.to(x.device)], self.drafts)

    def store(self, layer: Any, tokens: Any, batch: Batch) -> None:
        """For the training path, which has its readings already."""
        requests = batch.requests
        assert requests is not None
        with torch.no_grad():
            self._ready(layer, requests)
            tokens = mapped(lambda x: x.detach().flatten(0, 1)[None], tokens)
            self._write(layer, tokens, requests.rows, requests.cu_seqlens, requests.max_seqlen)

    def _accept(self, layer: Any, rows: Tensor, accepted: Packing) -> None:
        columns, drafts, self.drafts = accepted.live.shape[1], self.drafts, None
        tokens = mapped(lambda x: accepted.pack(x[:, :columns]), drafts)
        self._write(layer, tokens, rows, accepted.row_offsets(), columns)

    def _verify(self, layer: Any, tokens: Any, rows: Tensor, new: Packing, held: Packing) -> Tensor:
        """Reads through all the tokens that are held, and writes none."""
        drafts, columns = mapped(new.unpack, tokens), held.live.shape[1]
        if self.drafts is not None:
            drafts = mapped(lambda *pair: torch.cat(pair, 1), self.drafts, drafts)
        self.drafts = drafts
        y = self._step(
            layer, mapped(held.pack, drafts), rows, held.row_offsets(), columns, writes=False
        )
        return new.pack(held.unpack(y)[:, columns - new.live.shape[1] :])

    def advance(self, layer: Any, tokens: Any, batch: Batch) -> Tensor:
        requests = batch.requests
        assert requests is not None
        self._ready(layer, requests)
        rows, (accepted, new, held) = requests.rows, requests.drafts
        if accepted is not None:
            self._accept(layer, rows, accepted)
        if new is not None and held is not None:
            return self._verify(layer, tokens, rows, new, held)
        return self._step(
            layer, tokens, rows, requests.cu_seqlens, requests.max_seqlen, writes=True
        )
