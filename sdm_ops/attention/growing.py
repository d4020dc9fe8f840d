"""A paged cache that grows with a batch, and frees the pages that have left its window.

A page holds one token and never changes, so beams share their prefix. The `PageTable` decides where
tokens go, and each tensor of keys or values follows it through `resized`. Nothing synchronises.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Resize(NamedTuple):
    """What must happen to the keys and values before the next tokens are stored."""

    capacity: int  # in pages
    kept: Tensor | None  # the pages that move to the front, in order. None leaves all in place.


def writable(x: Tensor) -> Tensor:
    """A tensor that was made in inference mode cannot be written outside it, but its copy can."""
    if torch.compiler.is_compiling() or not x.is_inference():
        return x
    return x if torch.is_inference_mode_enabled() else x.clone()


def resized(pool: Tensor, resize: Resize | None) -> Tensor:
    """`pool` holds keys or values, as `[pages, page_size, heads, size]`."""
    if resize is None:
        return writable(pool)
    kept = pool if resize.kept is None else pool[resize.kept.to(pool.device)]
    return F.pad(kept, (0, 0) * 3 + (0, resize.capacity - len(kept)))


def _with_spare(size: int) -> int:
    """Sizes grow by half, so that most steps keep their shapes, and so their plans."""
    return size + size // 2


class PageTable:
    """The page of each position in each row. A freed position names page 0, and is never read."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.pages = torch.zeros(rows, 0, dtype=torch.int32, device=device)
        self.used = self.capacity = 0

    def make_room(self, new_tokens: int, lengths: Tensor | int, keep: int | None) -> Resize | None:
        """For `new_tokens` in each row. Only the last `keep` of its `lengths` are needed still."""
        rows = len(self.pages)
        needed = self.used if keep is None else min(self.used, rows * keep)
        wanted = _with_spare(needed + rows * new_tokens)
        is_full = self.used + rows * new_tokens > self.capacity
        if not is_full and (needed == self.used or self.capacity <= 2 * wanted):
            return None
        self.capacity = wanted
        return Resize(wanted, None if needed == self.used else self._compact(lengths, keep or 0))

    def _compact(self, lengths: Tensor | int, keep: int) -> Tensor:
        rows, device = len(self.pages), self.pages.device
        back = torch.arange(-keep, 0, device=device)[:, None].expand(keep, rows)
        positions = (back + lengths).T.clamp(min=0)
        kept = self.pages.gather(1, positions).flatten()
        self.pages, self.used = torch.zeros_like(self.pages), 0
        self.assign(positions, self.pages.shape[1])
        return kept

    def assign(self, positions: Tensor, limit: int) -> Tensor:
        """Gives new pages to `positions [rows, T]`, which are below `limit`, and returns them."""
        if limit > (width := self.pages.shape[1]):
            self.pages = F.pad(self.pages, (0, _with_spare(limit) - width))
        end = self.used + positions.numel()
        slots = torch.arange(self.used, end, dtype=torch.int32, device=positions.device)
        self.pages, self.used = writable(self.pages), end
        self.pages.scatter_(1, positions, slots.view_as(positions))
        return slots.view_as(positions)

    def select_rows(self, indices: Tensor) -> None:
        self.pages = self.pages[indices.to(self.pages.device)]
