"""Plans the forward sweep over short chunks, for serving and for training."""

import itertools
from typing import NamedTuple

from torch import Tensor

from ....common.sequences import Sequences
from ....runtime.builder import PlanBuilder
from ....runtime.spec import TensorSpec
from ...inputs import Residuals, Tokens
from ..slot_map import SlotMap
from . import banks
from .chunking import MAX_CHUNK
from .prepare import prepare
from .sweeps import Sweep, plan_fill_unowned

_WINDOW = 2**19  # tokens times streams prepared at once, which bounds prefill's working memory


class Outputs(NamedTuple):
    """What a training sweep fills."""

    y: TensorSpec | None  # [B, T, H, D], unless the tokens have no reads
    u: TensorSpec  # [B, H, T, D]
    final: TensorSpec | None = None  # [B, H, S, D], which starts as a copy of the bank


class _Values(NamedTuple):
    """As in csrc/memory/short_chunks/forward.cuh."""

    v: TensorSpec
    y: TensorSpec | None
    u: TensorSpec | None


def plan_prefill(
    plan: PlanBuilder,
    y: TensorSpec | None,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    slot_map: SlotMap,
) -> None:
    B, T, H, _ = x.v.shape
    rows_at_once = min(B, max(1, _WINDOW // (H * MAX_CHUNK)))
    tokens_at_once = max(1, _WINDOW // (rows_at_once * H * MAX_CHUNK)) * MAX_CHUNK
    if y:
        plan_fill_unowned(plan, y, sequences)
    for top, first in itertools.product(range(0, B, rows_at_once), range(0, T, tokens_at_once)):
        window = slice(top, top + rows_at_once), slice(first, first + tokens_at_once)
        tokens: Tokens[TensorSpec] = Tokens._make(tensor[window] for tensor in x)
        in_window = sequences._replace(of_tokens=sequences.of_tokens[window])
        prepared = prepare(
            plan, tokens, in_window, pool.shape[-2], first_token=first, places=slot_map.places
        )
        Sweep.for_serving(plan.card, prepared, pool).launch(
            plan,
            "serve",
            "sweep_in_pool",
            {"Value": x.v.dtype, "Bank": pool.dtype, "COMPACT": slot_map.is_compact},
            values=_Values(plan.aligned_rows(tokens.v), y and y[window], None),
            pool=pool,
            initial=slot_map.initial,
        )


def plan_training_sweep(
    plan: PlanBuilder,
    out: Outputs,
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    wanted: TensorSpec | None = None,
) -> None:
    """It leaves the rows of padding unwritten. banks.py explains `wanted`."""
    prepared = prepare(plan, x, sequences, bank.shape[-2])
    sweep = Sweep.for_training(plan.card, prepared, is_rare=wanted is not None)
    sweep.launch(
        plan,
        "train",
        "sweep_in_scratch",
        {"Value": x.v.dtype, "Bank": bank.dtype},
        values=_Values(plan.aligned_rows(x.v), out.y, out.u.permute(0, 2, 1, 3)),
        banks=banks.rounded(plan, bank, x.v.dtype, x.v.shape[0], wanted),
        final_banks=out.final,
        scratch=sweep.scratch_rows(plan),
    )


def plan_scan(
    plan: PlanBuilder,
    y: TensorSpec,
    final: TensorSpec | None,
    kept: Residuals[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    sequences: Sequences,
) -> None:
    plan.call(Tensor.zero_, kept.scales)  # these residuals carry their own exponents
    if sequences.offsets is not None:
        plan_fill_unowned(plan, y, sequences)
        plan_fill_unowned(plan, kept.u.permute(0, 2, 1, 3), sequences)
    out = Outputs(y, kept.u, final and plan.copy(final, bank))
    plan_training_sweep(plan, out, bank, x, sequences)
