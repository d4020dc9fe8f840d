"""Plans serving: a few tokens go through the recurrence, and more through the chunked form."""

from ...common.requests import Requests
from ...common.sequences import are_short, find_sequences
from ...runtime.builder import PlanBuilder
from ...runtime.spec import MAX_ALIGNMENT, TensorSpec
from ..inputs import Tokens
from . import regimes
from .decode import plan_decode
from .long_chunks import prefill as long_chunks
from .short_chunks import forward as short_chunks
from .slot_map import DENSE, NO_SOURCES, SlotMap


def plan_step(
    plan: PlanBuilder,
    y: TensorSpec | None,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
) -> None:
    """Without `y`, the tokens have no reads."""
    if 0 in x.v.shape:
        return
    if not are_short(x.v.shape[1], requests):
        plan_chunked(plan, y, pool, x, requests, DENSE)
        return
    sequences = requests.cu_seqlens and find_sequences(plan, x.v, requests, pool.shape[0]).of_tokens
    plan_decode(plan, y, pool, x, requests, sequences, NO_SOURCES)


def plan_chunked(
    plan: PlanBuilder,
    y: TensorSpec | None,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    slot_map: SlotMap,
) -> None:
    P = pool.shape[0]
    if y and requests.commit is not None:
        # Read all the tokens without writing, and then write the committed ones.
        long_chunks.plan_readings(
            plan, y, pool, x, find_sequences(plan, x.v, requests, P), slot_map
        )
        y = plan.empty(y.shape, y.dtype)
    is_short = pool.alignment() == MAX_ALIGNMENT and regimes.takes_short_chunks(plan.card, pool, x)
    sequences = find_sequences(plan, x.v, requests, P, drop_drafts=True)
    (short_chunks if is_short else long_chunks).plan_prefill(plan, y, pool, x, sequences, slot_map)
