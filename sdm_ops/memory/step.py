"""Plans serving: a few tokens go through the recurrence, and more through the chunked form."""

import itertools

from ..runtime.builder import PlanBuilder
from ..runtime.spec import TensorSpec
from . import tiles
from .chunk.forward import plan_sweep
from .chunk.prepare import prepare
from .chunk.records import Sweep
from .decode import plan_decode
from .inputs import Requests, Tokens
from .sequences import find_sequences

MAX_DECODE_TOKENS = 16
_LIKELY_DRAFT_TOKENS = 8  # for each request
_MAX_LIKELY_DRAFT_BATCH = 1024
_WINDOW = 65536  # tokens times streams prepared at once, which bounds prefill's working memory
_LONG_CHUNK = 1024


def _token_windows(T: int, C: int, streams: int) -> list[range]:
    cuts = {*range(0, T, max(1, _WINDOW // (streams * C)) * C), T}
    # A few tokens past the last whole chunk are cheaper as a window with small chunks.
    if C >= _LONG_CHUNK and T % C <= C // 4:
        cuts.add(T - T % C)
    return [range(*ends) for ends in itertools.pairwise(sorted(cuts))]


def _plan_prefill(
    plan: PlanBuilder,
    y: TensorSpec | None,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: TensorSpec,
) -> None:
    B, T, H, W = x.k.shape
    _, _, S, D = pool.shape
    C = tiles.chunk_size(T, S, W, D)
    rows_at_once = max(1, _WINDOW // (H * C))
    for top in range(0, B, rows_at_once):
        rows = slice(top, top + rows_at_once)
        tokens = x if rows_at_once >= B else Tokens._make(tensor[rows] for tensor in x)
        for window in _token_windows(T, C, B * H):
            prepared = prepare(plan, tokens, sequences[rows], S, Sweep.IN_PLACE, window)
            part = rows, slice(window.start, window.stop)
            plan_sweep(plan, y and y[part], pool, x.v[part], prepared)


def _are_short(T: int, requests: Requests[TensorSpec]) -> bool:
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
    P, _, S, _ = pool.shape
    if 0 in x.v.shape:
        return
    if _are_short(x.v.shape[1], requests):
        plan_decode(plan, y, pool, x, requests)
        return
    if y and requests.commit is not None:
        # Read all the tokens without writing, and then write the committed ones.
        prepared = prepare(plan, x, find_sequences(plan, x, requests, P), S, Sweep.READ_ONLY)
        plan_sweep(plan, y, pool, x.v, prepared)
        y = plan.empty(y.shape, y.dtype)
    _plan_prefill(plan, y, pool, x, find_sequences(plan, x, requests, P, drop_drafts=True))
