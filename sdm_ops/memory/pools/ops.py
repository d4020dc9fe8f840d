"""The helper ops by which the layer resets, copies, journals and restores its requests' banks."""

from torch import Tensor

from ...runtime.call import Call
from ...runtime.op import op
from .. import inputs, reference
from ..inputs import Writes
from ..planners.rows import plan_copy, plan_reset
from . import restore
from .journal import append, check_append, check_slots, plan_append


@op(mutates=["pool"], title="reset_rows")
def _memory_reset(call: Call, pool: Tensor, rows: Tensor, bank: Tensor) -> None:
    """Sets `pool[rows] = bank`, skipping negative rows."""
    inputs.check_reset(call.check, pool, rows, bank)
    call.check_values(inputs.check_reset_rows, pool, rows)
    call.fill(reference.reset, plan_reset, pool, rows, bank)


@op(mutates=["pool"], title="copy_rows")
def _memory_copy(call: Call, pool: Tensor, sources: Tensor, targets: Tensor) -> None:
    """Sets `pool[targets] = pool[sources]`, skipping the pairs with a negative row."""
    inputs.check_copy(call.check, pool, sources, targets)
    call.check_values(inputs.check_copy_rows, pool, sources, targets)
    call.fill(reference.copy, plan_copy, pool, sources, targets)


@op(mutates=["journal"], title="append_journal")
def _memory_append(
    call: Call,
    journal: Tensor,
    slots: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
) -> None:
    """Stores each token's record at its slot, skipping negative ones."""
    writes = Writes(k_idx, k, v, beta, g)
    check_append(call.check, journal, slots, writes)
    call.check_values(check_slots, journal, slots)
    call.run(append, plan_append, journal, slots, writes)


@op(mutates=["pool"], title="restore_rows")
def _memory_restore(
    call: Call,
    pool: Tensor,
    rows: Tensor,
    bank: Tensor,
    journal: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    num_writes: int,
    decay_per_write: bool,
    max_tokens: int | None,
) -> None:
    """Sets `pool[rows] = bank`, and replays the records, whose values have `bank`'s dtype."""
    prefixes = restore.Prefixes(rows, journal, page_table, seq_lens, max_tokens)
    inputs.check_reset(call.check, pool, rows, bank)
    inputs.check_pool(call.check, pool, pool.dtype)
    record = restore.check_restore(call.check, bank, prefixes, num_writes, decay_per_write)
    call.check_values(restore.check_prefixes, pool, prefixes)
    call.fill(restore.restore, restore.plan_restore, pool, bank, prefixes, record)
