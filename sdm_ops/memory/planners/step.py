"""Plans serving: a few tokens go through the recurrence, and more through the chunked form."""

from ...runtime.builder import PlanBuilder
from ...runtime.spec import MAX_ALIGNMENT, TensorSpec
from ..inputs import Requests, Tokens
from . import regimes
from .decode import plan_decode
from .long_chunks import prefill as long_chunks
from .sequences import find_sequences
from .short_chunks import forward as short_chunks
from .slot_map import DENSE, NO_SOURCES, SlotMap

MAX_DECODE_TOKENS = 16
_LIKELY_DRAFT_TOKENS = 8  # for each request
_MAX_LIKELY_DRAFT_BATCH = 1024


def are_short(T: int, requests: Requests[TensorSpec]) -> bool:
    """A ragged batch's lengths are on the device, so this may guess. Either path is right."""
    if requests.cu_seqlens is None:
        return T <= MAX_DECODE_TOKENS
    count = requests.cu_seqlens.shape[0] - 1
    longest = T - (count - 1)  # unless some are empty
    if requests.max_seqlen is not None:
        return min(longest, requests.max_seqlen) <= MAX_DECODE_TOKENS
    most_for_drafts = min(_LIKELY_DRAFT_TOKENS * count, _MAX_LIKELY_DRAFT_BATCH)
    return longest <= MAX_DECODE_TOKENS or (requests.commit is not None and most_for_drafts >= T)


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
    sequences = requests.cu_seqlens and find_sequences(plan, x, requests, pool.shape[0]).of_tokens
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
        long_chunks.plan_readings(plan, y, pool, x, find_sequences(plan, x, requests, P), slot_map)
        y = plan.empty(y.shape, y.dtype)
    is_short = pool.alignment() == MAX_ALIGNMENT and regimes.takes_short_chunks(plan.card, pool, x)
    sequences = find_sequences(plan, x, requests, P, drop_drafts=True)
    (short_chunks if is_short else long_chunks).plan_prefill(plan, y, pool, x, sequences, slot_map)
