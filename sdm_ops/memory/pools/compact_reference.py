"""A compact pool's ops in plain PyTorch, and the checks that what they write will fit."""

from typing import Any

import torch
from torch import Tensor

from ...common.requests import Requests, live_lengths
from ...runtime.value_checks import check_entries
from .. import inputs, reference
from ..inputs import Tokens
from .layout import UNWRITTEN, Layout, RowStatus


def written_slots(pool: Layout[Tensor], x: Tokens[Tensor], requests: Requests[Tensor]) -> Tensor:
    """The slots that a step commits, as indices into all the maps, and with repeats."""
    assert requests.rows is not None
    _, H, S = pool.places.shape
    starts, lengths = live_lengths(x.v, requests)
    if requests.commit is not None:
        lengths = lengths.minimum(requests.commit.clamp(min=0))
    request = torch.repeat_interleave(lengths)
    shifts = starts - (lengths.cumsum(0) - lengths)
    tokens = torch.arange(len(request), device=request.device) + shifts[request]
    heads = torch.arange(H, device=request.device)[:, None]
    maps = requests.rows[request, None, None].long() * H + heads
    return (maps * S + x.k_idx.flatten(0, 1)[tokens]).flatten()


def new_slots(pool: Layout[Tensor], x: Tokens[Tensor], requests: Requests[Tensor]) -> Tensor:
    """The distinct ones among them that have no place yet."""
    slots = written_slots(pool, x, requests)
    return slots[pool.places.view(-1)[slots] == UNWRITTEN].unique()


def check_room(op: str, pool: Layout[Tensor], growth: int) -> None:
    if growth > (free := int(pool.free_count)):
        raise ValueError(
            f"{op}: the pool's capacity of {len(pool.heap)} slots leaves {free} free, and this "
            f"call needs {growth} more. Reset a row, or call pool.grow."
        )


def check_step(
    op: str, pool: Layout[Tensor], x: Tokens[Tensor], requests: Requests[Tensor]
) -> None:
    rows = requests.rows
    assert rows is not None
    inputs.check_values(op, pool.places[..., None], x, requests)
    unusable = (pool.status >= RowStatus.NOT_COPIED).nonzero()
    check_entries(op, "rows", rows, torch.isin(rows, unusable), "to name a row that is ready")
    check_room(op, pool, len(new_slots(pool, x, requests)))


def check_copy(op: str, pool: Layout[Tensor], sources: Tensor, targets: Tensor) -> None:
    inputs.check_copy_rows(op, pool.places, sources, targets)
    live = (sources >= 0) & (targets >= 0)
    check_room(op, pool, int((pool.used[sources[live]] - pool.used[targets[live]]).sum()))


def place(pool: Layout[Tensor], slots: Tensor, values: Tensor) -> None:
    """Stores `values` in free places, for `slots` that have none: indices into all the maps."""
    P, H, S = pool.places.shape
    height = int(pool.free_count) - len(slots)
    places = pool.free_places[height : height + len(slots)]
    pool.places.view(-1)[slots], pool.heap[places] = places, values.to(pool.heap.dtype)
    pool.used.add_(torch.bincount(slots // (H * S), minlength=P))
    pool.free_count.fill_(height)


class _AsDense:
    """Answers the token loop's lookups, by row, head and slot, as a dense pool would."""

    def __init__(self, pool: Layout[Tensor], bank: Tensor) -> None:
        self.pool, self.bank = pool, bank
        self.shape, self.dtype = pool.places.shape, pool.heap.dtype

    def __getitem__(self, index: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        places, values = self.pool.places[index], self.bank[index[1:]].to(self.dtype)
        values[places >= 0] = self.pool.heap[places[places >= 0]]
        return values

    def __setitem__(self, index: tuple[Tensor, Tensor, Tensor], values: Tensor) -> None:
        """A slot with no place has only been read."""
        places = self.pool.places[index]
        self.pool.heap[places[places >= 0]] = values[places >= 0]


def step(
    y: Tensor | None,
    pool: Layout[Tensor],
    bank: Tensor,
    x: Tokens[Tensor],
    requests: Requests[Tensor],
) -> None:
    (H, S, _), slots = bank.shape, new_slots(pool, x, requests)
    place(pool, slots, bank[slots // S % H, slots % S])
    banks: Any = _AsDense(pool, bank)
    reference.step(y, banks, x, requests)


def reset(pool: Layout[Tensor], rows: Tensor) -> None:
    rows = rows[rows >= 0].unique()
    freed, height = pool.places[rows], int(pool.free_count)
    freed = freed[freed >= 0]
    pool.free_places[height : height + len(freed)] = freed
    pool.free_count.add_(len(freed))
    pool.places[rows], pool.used[rows], pool.status[rows] = UNWRITTEN, 0, RowStatus.READY


def copy(pool: Layout[Tensor], sources: Tensor, targets: Tensor) -> None:
    live = (sources >= 0) & (targets >= 0)
    sources, targets = sources[live], targets[live].long()
    maps, status = pool.places[sources].flatten(1), pool.status[sources]
    pairs, slots = (maps >= 0).nonzero().T
    values = pool.heap[maps[pairs, slots]]
    reset(pool, targets)
    place(pool, targets[pairs] * maps.shape[1] + slots, values)
    pool.status[targets] = status
