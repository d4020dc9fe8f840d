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

    def changes(self, labels: Tensor) -> Tensor:
        """`[B * T]`: whether a packed token's label in `labels [B, T]` differs from the last's."""
        return F.pad(self.pack(labels)[0].diff() != 0, (1, 0))

    def restarts(self, position_ids: Tensor) -> Tensor:
        """`[B * T]`: whether a packed token's position is not past the last's."""
        return F.pad(self.pack(position_ids)[0].diff() <= 0, (1, 0))

    def row_starts(self) -> Tensor:
        """`[B * T]`: whether a packed token is the first of its row. All padding counts as such."""
        rows = self.order // self.live.shape[1]
        return F.pad(rows.diff() != 0, (1, 0), value=True) | ~self.pack(self.live)[0]

    def marks_of(self, offsets: Tensor) -> Tensor:
        """`[B * T]`: whether one of these offsets, which count live tokens, is a packed token's."""
        marks = self.order.new_zeros(len(self.order) + 1, dtype=torch.bool)
        return marks.index_fill(0, offsets.to(self.order).clamp(0, len(self.order)), True)[:-1]

    def offsets_of(self, starts: Tensor) -> Tensor:
        """The `cu_seqlens` of documents that start at these packed tokens, `row_starts` among them.

        There is one offset for each token, and the last ones are those of empty documents.
        """
        tokens = torch.arange(count := len(starts), device=starts.device)
        firsts = tokens.where(starts, count).sort().values
        return F.pad(firsts, (0, 1), value=count).minimum(self.live.sum())
