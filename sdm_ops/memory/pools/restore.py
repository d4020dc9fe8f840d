"""Restores rows of a pool from a paged journal: it resets them, and replays their writes.

Reading the pages is a small part of the work, so the planner does that in plain PyTorch too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from ...common.requests import Requests, repeats
from ...runtime.builder import PlanBuilder
from ...runtime.checks import Checker
from ...runtime.dtypes import INDICES
from ...runtime.spec import TensorLike, TensorSpec
from ...runtime.value_checks import check_entries
from .. import inputs, reference
from ..inputs import Tokens, Writes
from ..planners import compact
from ..planners.rows import plan_reset
from ..planners.step import plan_step
from . import compact_reference
from .journal import Record, check_journal
from .layout import Layout, RowStatus

MAX_RESTORED_TOKENS = 2**24
_WINDOW = 32768  # tokens that are read at once, which bounds the working memory


class Prefixes(NamedTuple, Generic[TensorLike]):
    """What to restore, and where its records lie."""

    rows: TensorLike  # [N]
    journal: TensorLike  # [pages, page_size, width]
    page_table: TensorLike  # [N, max_pages]
    seq_lens: TensorLike  # [N]
    max_tokens: int | None

    def room(self) -> int:
        """For the tokens of one request."""
        return self.page_table.shape[1] * self.journal.shape[1]

    def most_tokens(self) -> int:
        return self.rows.shape[0] * self.room() if self.max_tokens is None else self.max_tokens


def check_restore(
    check: Checker, bank: Tensor, x: Prefixes[Tensor], W: int, decay_per_write: bool
) -> Record:
    """After the pool, the bank and the rows."""
    check.within("W", W, 1, inputs.MAX_ENTRIES)
    record = Record.of(check.sizes["H"], check.sizes["D"], W, decay_per_write, bank.dtype)
    check_journal(check, x.journal, record)
    check.tensor("page_table", x.page_table, ("N", "max_pages"), INDICES)
    check.tensor("seq_lens", x.seq_lens, "N", INDICES)
    name = "max_tokens, by default all that page_table has room for,"
    check.within(name, x.most_tokens(), 0, MAX_RESTORED_TOKENS)
    return record


def _faults(x: Prefixes[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The bad lengths, the bad entries of the table, and the lengths that pass `max_tokens`."""
    (pages, page_size, _), live = x.journal.shape, x.rows >= 0
    bad_lengths = live & ((x.seq_lens < 0) | (x.seq_lens.long() > x.room()))
    lengths = x.seq_lens.long() * (live & ~bad_lengths)
    page_starts = torch.arange(x.page_table.shape[1], device=lengths.device) * page_size
    bad_pages = (page_starts < lengths[:, None]) & ((x.page_table < 0) | (x.page_table >= pages))
    return bad_lengths, bad_pages, (lengths > 0) & (lengths.cumsum(0) > x.most_tokens())


def check_prefixes(op: str, pool: Tensor, x: Prefixes[Tensor]) -> None:
    inputs.check_reset_rows(op, pool, x.rows)
    check_entries(op, "rows", x.rows, (x.rows >= 0) & repeats(x.rows), "to differ")
    bad_lengths, bad_pages, too_many = _faults(x)
    check_entries(op, "seq_lens", x.seq_lens, bad_lengths, f"from 0 to {x.room()}")
    check_entries(op, "page_table", x.page_table, bad_pages, f"from 0 to {len(x.journal) - 1}")
    check_entries(op, "seq_lens", x.seq_lens, too_many, f"to sum to at most {x.most_tokens()}")


def _lay_end_to_end(offsets: Tensor, failed_rows: Tensor, *prefixes: Any) -> None:
    """A request with a fault gets no tokens, and its row goes to `failed_rows`."""
    x = Prefixes(*prefixes)
    bad_lengths, bad_pages, too_many = _faults(x)
    failed = bad_lengths | bad_pages.any(1) | too_many
    offsets[:1].zero_()
    torch.cumsum(x.seq_lens * ((x.rows >= 0) & ~failed), 0, out=offsets[1:])
    failed_rows.copy_(x.rows.where(failed, -1))


def _read(
    out: list[Tensor],
    out_offsets: Tensor,
    record: Record,
    first: int,
    offsets: Tensor,
    journal: Tensor,
    page_table: Tensor,
) -> None:
    """Fills the `Writes` of a ragged batch, with the tokens from `first` on."""
    count, page_size = out[0].shape[1], journal.shape[1]
    torch.clamp(offsets - first, 0, count, out=out_offsets)
    tokens = torch.arange(first, first + count, device=offsets.device)
    live = tokens < offsets[-1]
    requests = (torch.searchsorted(offsets, tokens, right=True) - 1) * live
    positions = (tokens - offsets[requests]) * live
    pages = page_table[requests, positions // page_size] * live
    places = pages, positions % page_size
    for field, tensor in zip(record.fields, out, strict=True):
        tensor[0].copy_(field.of_tensor(journal)[places])


def _replayed_dtypes(record: Record, pool: Tensor | TensorSpec) -> list[torch.dtype]:
    """Under autocast, values are stored wider than they came, and than the pool may be."""
    dtypes: Any = Writes._make(field.dtype for field in record.fields)
    fits = pool.dtype in inputs.POOL_DTYPES[dtypes.v]
    return list(dtypes if fits else dtypes._replace(v=pool.dtype))


def _replayed(
    pool: Tensor, x: Prefixes[Tensor], record: Record
) -> tuple[Tokens[Tensor], Requests[Tensor]]:
    """All the prefixes as one step. `pool` gives only the dtype."""
    offsets = x.rows.new_empty(len(x.rows) + 1, dtype=torch.int64)
    _lay_end_to_end(offsets, torch.empty_like(x.rows), *x)
    writes = [
        pool.new_empty(1, int(offsets[-1]), *field.shape, dtype=dtype)
        for field, dtype in zip(record.fields, _replayed_dtypes(record, pool), strict=True)
    ]
    _read(writes, offsets.clone(), record, 0, offsets, x.journal, x.page_table)
    return Writes(*writes).as_tokens(), Requests(offsets, rows=x.rows)


def restore(pool: Tensor, bank: Tensor, x: Prefixes[Tensor], record: Record) -> None:
    """The reference."""
    tokens, requests = _replayed(pool, x, record)
    inputs.check_values("restore_rows", pool, tokens, requests)
    reference.reset(pool, x.rows, bank)
    reference.step(None, pool, tokens, requests)


def restore_compact(
    pool: Layout[Tensor], bank: Tensor, x: Prefixes[Tensor], record: Record
) -> None:
    """The reference."""
    tokens, requests = _replayed(pool.heap, x, record)
    inputs.check_values("restore_rows", pool.places[..., None], tokens, requests)
    wanted = len(compact_reference.written_slots(pool, tokens, requests).unique())
    held = int(pool.used[x.rows[x.rows >= 0]].sum())
    compact_reference.check_room("restore_rows", pool, wanted - held)
    compact_reference.reset(pool, x.rows)
    compact_reference.step(None, pool, bank, tokens, requests)


def _plan_replay(
    plan: PlanBuilder,
    pool: TensorSpec,
    x: Prefixes[TensorSpec],
    record: Record,
    write: Callable[[Tokens[TensorSpec], Requests[TensorSpec]], None],
) -> TensorSpec:
    """Calls `write` for each window of tokens. Returns the rows whose prefix has a fault."""
    (N,) = x.rows.shape
    offsets, failed_rows = plan.empty((N + 1,), torch.int64), plan.empty((N,), x.rows.dtype)
    plan.call(_lay_end_to_end, offsets, failed_rows, *x)
    total = min(x.most_tokens(), N * x.room()) if x.journal.shape[0] else 0
    for first in range(0, total, _WINDOW):
        writes = [
            plan.empty((1, min(_WINDOW, total - first), *field.shape), dtype)
            for field, dtype in zip(record.fields, _replayed_dtypes(record, pool), strict=True)
        ]
        in_window = plan.empty(offsets.shape, offsets.dtype)
        plan.call(_read, writes, in_window, record, first, offsets, x.journal, x.page_table)
        write(Writes(*writes).as_tokens(), Requests(in_window, rows=x.rows))
    return failed_rows


def plan_restore(
    plan: PlanBuilder, pool: TensorSpec, bank: TensorSpec, x: Prefixes[TensorSpec], record: Record
) -> None:
    plan_reset(plan, pool, x.rows, bank)
    failed_rows = _plan_replay(plan, pool, x, record, partial(plan_step, plan, None, pool))
    nan = plan.empty((), bank.dtype)
    plan.call(Tensor.fill_, nan, torch.nan)
    plan_reset(plan, pool, failed_rows, nan.expand(*bank.shape))


def plan_restore_compact(
    plan: PlanBuilder,
    pool: Layout[TensorSpec],
    bank: TensorSpec,
    x: Prefixes[TensorSpec],
    record: Record,
) -> None:
    compact.plan_reset(plan, pool, x.rows)
    write = partial(compact.plan_step, plan, None, pool, bank, refusal=RowStatus.NOT_RESTORED)
    failed_rows = _plan_replay(plan, pool.heap, x, record, write)
    compact.plan_reset(plan, pool, failed_rows, RowStatus.BAD_PREFIX)
