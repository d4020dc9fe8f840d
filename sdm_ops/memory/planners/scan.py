"""Plans training, forward and backward, on the chunks that suit its shape."""

from torch import Tensor

from ...common.requests import Requests
from ...common.sequences import find_sequences
from ...runtime.builder import PlanBuilder
from ...runtime.spec import TensorSpec
from ..inputs import Cotangents, Gradients, Residuals, Tokens
from . import regimes
from .long_chunks import backward as long_backward
from .long_chunks import forward as long_forward
from .short_chunks import backward as short_backward
from .short_chunks import forward as short_forward


def plan_scan(
    plan: PlanBuilder,
    y: TensorSpec,
    final: TensorSpec | None,
    kept: Residuals[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    cu_seqlens: TensorSpec | None,
) -> None:
    if 0 in y.shape:
        if final:
            plan.copy(final, bank)
        return
    sequences = find_sequences(plan, x.v, Requests(cu_seqlens))
    forward = short_forward if regimes.takes_short_chunks(plan.card, bank, x) else long_forward
    forward.plan_scan(plan, y, final, kept, bank, x, sequences)


def _without_tokens(d_bank: Tensor, d_final: Tensor | None, *others: Tensor) -> None:
    for gradient in (d_bank, *others):
        gradient.zero_()
    if d_final is not None:
        d_bank.copy_(d_final.sum_to_size(d_bank.shape))


def plan_scan_backward(
    plan: PlanBuilder,
    out: Gradients[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    cu_seqlens: TensorSpec | None,
    kept: Residuals[TensorSpec],
    given: Cotangents[TensorSpec],
) -> None:
    if 0 in x.v.shape:
        plan.call(_without_tokens, out.bank, given.final, *out[1:])
        return
    sequences = find_sequences(plan, x.v, Requests(cu_seqlens))
    if regimes.takes_short_chunks(plan.card, bank, x):
        short_backward.plan_scan_backward(plan, out, bank, x, sequences, kept, given)
        return
    terms_cancel = long_backward.plan_scan_backward(plan, out, bank, x, sequences, kept, given)
    # Where many of a long chunk's terms cancel, its float16 matrices leave the gradients imprecise.
    if regimes.can_take_short_chunks(plan.card, bank, x):
        short_backward.plan_repeat_if(plan, terms_cancel, out, bank, x, sequences, given)
