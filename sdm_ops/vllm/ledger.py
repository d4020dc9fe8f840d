"""The scheduler's account of a compact pool, which lies in the workers.

How much a request writes depends on its data, and the scheduler learns of it a step or two late.
So each holder of a row is charged a bound: what it was last reported to use, plus the most that its
tokens since then can write. The bounds never sum to more than the capacity, so every step fits.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class PoolSize(NamedTuple):
    """Slots are counted over all the memory layers of one rank. With none, only rows count."""

    rows: int
    capacity: int  # at least `slots_per_row`
    slots_per_row: int
    slots_per_token: int  # the most that one writes


class Change(NamedTuple):
    """A row becomes a copy of another, or with no source is emptied."""

    source: int | None
    row: int


@dataclasses.dataclass(eq=False, slots=True)
class Holder:
    """A running request, or a snapshot of a prefix."""

    row: int
    used: int  # as last reported, or a bound on that
    unreported: int = 0  # tokens in steps that have been scheduled
    granted: int = 0  # tokens that have room, and are not yet scheduled
    bound: int = 0
    is_live: bool = True


class Ledger:
    """Snapshots take what running requests leave, and the least recently used make way first.

    `headroom` is the tokens that each running request must still have room for after an admission.
    """

    def __init__(self, size: PoolSize, headroom: int) -> None:
        self.size, self.headroom = size, headroom
        self.requests: dict[Hashable, Holder] = {}
        self.snapshots: dict[Hashable, Holder] = {}  # by prefix, the least recently used first
        self._free_rows = list(range(size.rows))[::-1]
        self._free = size.capacity  # beyond all the bounds
        self._changes: list[Change] = []
        self._in_step: list[tuple[Holder, int]] = []  # with their tokens
        self._new_snapshots: dict[Hashable, Holder] = {}  # that the step will take

    def _bound(self, used: int, tokens: int) -> int:
        return min(used + tokens * self.size.slots_per_token, self.size.slots_per_row)

    def _charge(self, holder: Holder) -> None:
        bound = self._bound(holder.used, holder.unreported + holder.granted)
        self._free, holder.bound = self._free + holder.bound - bound, bound

    def _release(self, holder: Holder) -> None:
        holder.is_live, self._free = False, self._free + holder.bound
        self._free_rows.append(holder.row)
        self._changes.append(Change(None, holder.row))

    def _can_free(self, slots: int, rows: int = 0) -> bool:
        if slots <= self._free and rows <= len(self._free_rows):
            return True
        bounds = [x.bound for x in self.snapshots.values()]
        return slots <= self._free + sum(bounds) and rows <= len(self._free_rows) + len(bounds)

    def _evict_for(self, slots: int, rows: int = 0) -> None:
        while slots > self._free or rows > len(self._free_rows):
            self._release(self.snapshots.pop(next(iter(self.snapshots))))

    def _growth(self, holder: Holder, tokens: int) -> int:
        ahead = holder.unreported + max(holder.granted, tokens)
        return self._bound(holder.used, ahead) - holder.bound

    # Each `can_` method changes nothing, and its partner may be called once it has returned True.

    def can_admit(self, tokens: int, prefix: Hashable | None) -> bool:
        """Whether a request fits that has `tokens` to compute, after that prefix's snapshot."""
        used = 0 if prefix is None else self.snapshots[prefix].bound
        headroom = len(self.requests) * self.headroom * self.size.slots_per_token
        if self.size.capacity >= (len(self.requests) + 1) * self.size.slots_per_row:
            headroom = 0  # no request can run short
        return self._can_free(self._bound(used, tokens) + headroom, rows=1)

    def admit(self, request: Hashable, tokens: int, prefix: Hashable | None) -> int:
        """Returns the request's row. It takes over the snapshot, if a copy would not fit."""
        snapshot = None if prefix is None else self.snapshots.pop(prefix)
        used = 0 if snapshot is None else snapshot.bound
        slots = self._bound(used, tokens)
        if snapshot is not None and not self._can_free(slots, rows=1):
            holder, snapshot.is_live = Holder(snapshot.row, used, bound=used), False
            self._evict_for(slots - used)
        else:
            self._evict_for(slots, rows=1)
            holder = Holder(self._free_rows.pop(), used)
            if snapshot is not None:
                self.snapshots[prefix] = snapshot
                self._changes.append(Change(snapshot.row, holder.row))
        self.requests[request], holder.granted = holder, tokens
        self._charge(holder)
        return holder.row

    def can_extend(self, request: Hashable, tokens: int) -> bool:
        """Whether a running request's next `tokens` fit."""
        return self._can_free(self._growth(self.requests[request], tokens))

    def extend(self, request: Hashable, tokens: int) -> None:
        holder = self.requests[request]
        self._evict_for(self._growth(holder, tokens))
        holder.granted = max(holder.granted, tokens)
        self._charge(holder)

    def release(self, request: Hashable) -> None:
        if (holder := self.requests.pop(request, None)) is not None:
            self._release(holder)

    def drop_snapshots(self) -> None:
        while self.snapshots:
            self._release(self.snapshots.popitem()[1])

    # A step: any snapshots, then each request's tokens, and then `finish_step`.

    def take_snapshot(self, request: Hashable, tokens: int, prefix: Hashable) -> int | None:
        """The row for a copy of the request after `tokens` of this step, if there is room."""
        holder = self.requests[request]
        slots = self._bound(holder.used, holder.unreported + tokens)
        is_known = prefix in self.snapshots or prefix in self._new_snapshots
        if is_known or not self._can_free(slots, rows=1):
            return None
        self._evict_for(slots, rows=1)
        self._new_snapshots[prefix] = snapshot = Holder(self._free_rows.pop(), slots)
        self._charge(snapshot)
        self._in_step.append((snapshot, 0))
        return snapshot.row

    def schedule(self, request: Hashable, tokens: int) -> None:
        holder = self.requests[request]
        assert tokens <= holder.granted
        holder.granted, holder.unreported = holder.granted - tokens, holder.unreported + tokens
        self._in_step.append((holder, tokens))

    def finish_step(self) -> tuple[list[Change], list[tuple[Holder, int]]]:
        """What the workers must do before the step, in order, and what `settle` needs after it."""
        self.snapshots |= self._new_snapshots
        result = self._changes, self._in_step
        self._changes, self._in_step, self._new_snapshots = [], [], {}
        return result

    def settle(self, in_step: list[tuple[Holder, int]], used: Sequence[int]) -> None:
        """Takes the slots that each row held after a step."""
        for holder, tokens in in_step:
            if holder.is_live:
                holder.used, holder.unreported = used[holder.row], holder.unreported - tokens
                self._charge(holder)
