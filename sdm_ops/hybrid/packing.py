"""Lays a padded batch's live tokens end to end, in one row, with the padding after them.

No size depends on the data, so it traces whole and never synchronises.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Packing(NamedTuple):
    live: Tensor  # [B, T], bool
    order: Tensor  # [B * T]: where in the batch each packed token was

    @classmethod
    def of(cls, live: Tensor) -> "Packing":
        return cls(live, live.flatten().to(torch.uint8).argsort(descending=True, stable=True))

    def pack(self, x: Tensor) -> Tensor:
        """From `[B, T, ...]` to `[1, B * T, ...]`."""
        return x.flatten(0, 1)[self.order][None]

    def unpack(self, x: Tensor) -> Tensor:
        return torch.empty_like(x[0]).index_copy(0, self.order, x[0]).unflatten(0, self.live.shape)

    def positions(self) -> Tensor:
        """`[B, T]`: how many live tokens come before each in its row."""
        return self.live.cumsum(1) - self.live.long()

    def row_offsets(self) -> Tensor:
        """`[B + 1]`: the `cu_seqlens` of the rows."""
        return F.pad(self.live.sum(1).cumsum(0), (1, 0))

    def document_starts(self, position_ids: Tensor) -> Tensor:
        """`[B * T]`: whether each packed token begins a document. Every padding token does.

        A document goes on while positions rise by one, with or without counting its padding.
        """
        T = self.live.shape[1]
        step, columns_apart = self.pack(position_ids)[0].diff(), self.order.diff()
        goes_on = (step == 1) | (step == columns_apart)
        goes_on &= ((self.order // T).diff() == 0) & self.pack(self.live)[0, 1:]
        return F.pad(~goes_on, (1, 0), value=True)
