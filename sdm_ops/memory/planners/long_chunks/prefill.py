"""Plans serving over long chunks, a window of tokens at a time."""

import itertools

from ....common.sequences import Sequences
from ....runtime.builder import PlanBuilder
from ....runtime.spec import TensorSpec
from ...inputs import Tokens
from .. import tiles
from ..slot_map import SlotMap
from .forward import plan_sweep
from .prepare import prepare
from .records import Sweep

_WINDOW = 65536  # tokens times streams prepared at once, which bounds prefill's working memory
_LONG_CHUNK = 1024


def _token_windows(T: int, C: int, streams: int) -> list[range]:
    cuts = {*range(0, T, max(1, _WINDOW // (streams * C)) * C), T}
    # A few tokens past the last whole chunk are cheaper as a window with small chunks.
    if C >= _LONG_CHUNK and T % C <= C // 4:
        cuts.add(T - T % C)
    return [range(*ends) for ends in itertools.pairwise(sorted(cuts))]


def plan_prefill(
    plan: PlanBuilder,
    y: TensorSpec | None,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    slot_map: SlotMap,
) -> None:
    B, T, H, W = x.k.shape
    _, _, S, D = pool.shape
    C = tiles.chunk_size(T, S, W, D)
    rows_at_once = max(1, _WINDOW // (H * C))
    for top in range(0, B, rows_at_once):
        rows = slice(top, top + rows_at_once)
        tokens = x if rows_at_once >= B else Tokens._make(tensor[rows] for tensor in x)
        for window in _token_windows(T, C, B * H):
            prepared = prepare(plan, tokens, sequences.of_tokens[rows], S, Sweep.IN_PLACE, window)
            part = rows, slice(window.start, window.stop)
            plan_sweep(plan, y and y[part], pool, x.v[part], prepared, slot_map=slot_map)


def plan_readings(
    plan: PlanBuilder,
    y: TensorSpec,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    slot_map: SlotMap,
) -> None:
    """Fills `y`, and leaves the pool as it is."""
    prepared = prepare(plan, x, sequences.of_tokens, pool.shape[-2], Sweep.READ_ONLY)
    plan_sweep(plan, y, pool, x.v, prepared, slot_map=slot_map)
