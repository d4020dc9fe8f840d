"""The helper ops on a compact pool. Each takes the tensors of its `Layout` first.

`bank` is the initial bank, `[H, S, D]`, which they only read.
"""

from torch import Tensor

from ...common.requests import Requests, check_requests
from ...runtime.call import Call
from ...runtime.checks import Checker
from ...runtime.dtypes import FLOATS, INDICES
from ...runtime.op import op
from .. import inputs
from ..inputs import Tokens, Writes
from ..planners import compact
from . import compact_reference as reference
from . import restore
from .layout import Layout, check_layout


def _check_step(
    check: Checker, pool: Layout[Tensor], bank: Tensor, v: Tensor, requests: Requests[Tensor]
) -> None:
    """After the tokens."""
    check.tensor("bank", bank, "HSD", FLOATS)
    check_layout(check, pool, inputs.POOL_DTYPES[v.dtype])
    check_requests(check, requests)


@op(mutates=Layout._fields, title="step")
def _compact_step(
    call: Call,
    heap: Tensor,
    places: Tensor,
    free_places: Tensor,
    free_count: Tensor,
    used: Tensor,
    status: Tensor,
    bank: Tensor,
    rows: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None,
    commit: Tensor | None,
    max_seqlen: int | None,
) -> Tensor:
    """As `memory_step`."""
    pool = Layout(heap, places, free_places, free_count, used, status)
    x = Tokens(k_idx, k, v, beta, g, q_idx, q)
    requests = Requests(cu_seqlens, commit, -1, rows, max_seqlen)
    inputs.check_tokens(call.check, x)
    _check_step(call.check, pool, bank, v, requests)
    call.check_values(reference.check_step, pool, x, requests)
    y = call.empty(v.shape, v.dtype)
    call.fill(reference.step, compact.plan_step, y, pool, bank, x, requests)
    return y


@op(mutates=Layout._fields, title="write_rows")
def _compact_write(
    call: Call,
    heap: Tensor,
    places: Tensor,
    free_places: Tensor,
    free_count: Tensor,
    used: Tensor,
    status: Tensor,
    bank: Tensor,
    rows: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None,
    commit: Tensor | None,
    max_seqlen: int | None,
) -> None:
    """As `memory_write`."""
    pool = Layout(heap, places, free_places, free_count, used, status)
    writes = Writes(k_idx, k, v, beta, g)
    requests = Requests(cu_seqlens, commit, -1, rows, max_seqlen)
    inputs.check_writes(call.check, writes)
    _check_step(call.check, pool, bank, v, requests)
    x = writes.as_tokens()
    call.check_values(reference.check_step, pool, x, requests)
    call.run(reference.step, compact.plan_step, None, pool, bank, x, requests)


@op(mutates=Layout._fields, title="reset_rows")
def _compact_reset(
    call: Call,
    heap: Tensor,
    places: Tensor,
    free_places: Tensor,
    free_count: Tensor,
    used: Tensor,
    status: Tensor,
    rows: Tensor,
) -> None:
    """Frees all that `rows` hold, skipping negative ones."""
    pool = Layout(heap, places, free_places, free_count, used, status)
    check_layout(call.check, pool, FLOATS)
    call.check.tensor("rows", rows, "N", INDICES)
    call.check_values(inputs.check_reset_rows, places, rows)
    call.run(reference.reset, compact.plan_reset, pool, rows)


@op(mutates=Layout._fields, title="copy_rows")
def _compact_copy(
    call: Call,
    heap: Tensor,
    places: Tensor,
    free_places: Tensor,
    free_count: Tensor,
    used: Tensor,
    status: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> None:
    """Gives each target its own copy of what its source has written."""
    pool = Layout(heap, places, free_places, free_count, used, status)
    check_layout(call.check, pool, FLOATS)
    inputs.check_pairs(call.check, sources, targets)
    call.check_values(reference.check_copy, pool, sources, targets)
    call.run(reference.copy, compact.plan_copy, pool, sources, targets)


@op(mutates=Layout._fields, title="restore_rows")
def _compact_restore(
    call: Call,
    heap: Tensor,
    places: Tensor,
    free_places: Tensor,
    free_count: Tensor,
    used: Tensor,
    status: Tensor,
    rows: Tensor,
    bank: Tensor,
    journal: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    num_writes: int,
    decay_per_write: bool,
    max_tokens: int | None,
) -> None:
    """Resets `rows`, and replays the records, whose values have `bank`'s dtype."""
    pool = Layout(heap, places, free_places, free_count, used, status)
    prefixes = restore.Prefixes(rows, journal, page_table, seq_lens, max_tokens)
    call.check.tensor("bank", bank, "HSD", FLOATS)
    check_layout(call.check, pool, FLOATS)
    call.check.tensor("rows", rows, "N", INDICES)
    record = restore.check_restore(call.check, bank, prefixes, num_writes, decay_per_write)
    call.check_values(restore.check_prefixes, places, prefixes)
    call.run(restore.restore_compact, restore.plan_restore_compact, pool, bank, prefixes, record)
