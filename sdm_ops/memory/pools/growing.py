"""A compact pool that grows, so that no request is ever refused.

The host keeps a bound on the slots in use, and asks the device only when that passes the capacity.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...common.requests import Requests
from ..inputs import Tokens
from .compact import CompactPool
from .compact_reference import written_slots
from .layout import UNWRITTEN, Layout

_SPARE_TOKENS = 32  # for each row, so that decoding asks at most once in 8 steps


def _count_new_slots(pool: Layout[Tensor], x: Tokens[Tensor], requests: Requests[Tensor]) -> int:
    marks = torch.zeros_like(pool.places, dtype=torch.bool)
    marks.view(-1)[written_slots(pool, x, requests)] = True
    return int((marks & (pool.places == UNWRITTEN)).sum())


class GrowingPool:
    """It keeps no reference to a layer, whose weights may be sharded or offloaded."""

    def __init__(self, bank: Tensor, rows: int, dtype: torch.dtype, num_writes: int) -> None:
        self.pool = CompactPool.empty((rows, *bank.shape), 0, dtype, bank.device)
        self.slots_per_token = len(bank) * num_writes
        self.most_used = 0

    @classmethod
    def from_dense(cls, dense: Tensor, bank: Tensor, num_writes: int) -> "GrowingPool":
        grown = cls(bank, len(dense), dense.dtype, num_writes)
        written = (dense != bank.to(dense.dtype)).any(-1)
        grown._refill(written, dense[written], torch.zeros_like(grown.pool.status))
        return grown

    def _with_spare(self, slots: int, rows: int) -> int:
        _, H, S, _ = self.pool.shape
        spare = max(slots // 4, rows * _SPARE_TOKENS * self.slots_per_token)
        return min(slots + spare, rows * H * S)

    def make_room(self, most_new: int, count_new: Callable[[], int] | None = None) -> bool:
        """For a step that writes up to `most_new` new slots. Returns whether the heap has moved.

        `count_new` gives their true number, which for a long prompt is far smaller.
        """
        pool, rows = self.pool, len(self.pool)
        is_full_size = pool.capacity == pool.tensors.places.numel()
        if is_full_size or self.most_used + most_new <= pool.capacity:
            self.most_used += most_new
            return False
        used, margin = int(pool.used.sum()), rows * _SPARE_TOKENS // 4 * self.slots_per_token
        if count_new is not None and most_new > margin:
            most_new = count_new()
        self.most_used = used + most_new
        if self.most_used + margin <= pool.capacity:
            return False
        pool.grow(self._with_spare(self.most_used, rows))
        return True

    def make_room_for(self, x: Tokens[Tensor], requests: Requests[Tensor]) -> None:
        """Compiled code cannot ask the device, so there it makes room for whole banks."""
        if torch.compiler.is_compiling():
            if self.pool.capacity < (every_slot := self.pool.tensors.places.numel()):
                self.pool.grow(every_slot)
            return
        most_new = x.v.shape[0] * x.v.shape[1] * self.slots_per_token
        self.make_room(most_new, lambda: _count_new_slots(self.pool.tensors, x, requests))

    def select_rows(self, indices: Tensor) -> None:
        """Keeps these rows, in this order. A row may be named more than once."""
        old, indices = self.pool.tensors, indices.to(self.pool.device)
        places = old.places[indices]
        self._refill(places >= 0, old.heap[places[places >= 0]], old.status[indices])

    def _refill(self, written: Tensor, values: Tensor, status: Tensor) -> None:
        """A new pool, whose `written [rows, H, S]` slots have these `values`, in order."""
        old, count, rows = self.pool, len(values), len(written)
        keeps_size = count <= old.capacity <= written.numel()  # and so its plans
        capacity = old.capacity if keeps_size else self._with_spare(count, rows)
        self.pool = CompactPool.empty((rows, *old.shape[1:]), capacity, old.dtype, old.device)
        new = self.pool.tensors
        new.places[written] = new.free_places[capacity - count :]
        new.heap[capacity - count :] = values
        new.free_count.sub_(count)
        new.used.copy_(written.sum((1, 2)))
        new.status.copy_(status)
        self.most_used = count
