"""The workloads for product-key top-k."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ...memory.ops import _product_key_topk_backward, product_key_topk
from ...runtime.backend import reference_ops
from .case import Workload, cold_sets, normal, relative_error


def _torch_topk(scores: Tensor, factors: Sequence[int], k: int) -> tuple[Tensor, Tensor]:
    ranked = [part.topk(min(k, part.shape[1])) for part in scores.split(list(factors), 1)]
    values, slots = ranked[0]
    for size, (best, columns) in zip(factors[1:], ranked[1:], strict=True):
        values, at = (values[:, :, None] + best[:, None]).flatten(1).topk(k)
        slots = slots.gather(1, at // best.shape[1]) * size + columns.gather(1, at % best.shape[1])
    return values, slots


def forward(rows: int, factors: Sequence[int], k: int) -> Workload:
    sets = [normal(rows, sum(factors)) for _ in range(4)]

    def errors() -> dict[str, float]:
        got = product_key_topk(sets[0], factors, k)
        with reference_ops():
            expected = product_key_topk(sets[0], factors, k)
        return dict(zip(("values", "slots"), map(relative_error, got, expected), strict=True))

    calls = [partial(product_key_topk, scores, factors, k) for scores in sets]
    baseline = [partial(_torch_topk, scores, factors, k) for scores in sets]
    return Workload(calls, errors, 0.0, sets[0].nbytes + rows * k * 6, {"PyTorch": baseline})


def backward(rows: int, factors: Sequence[int], k: int) -> Workload:
    scores = normal(rows, sum(factors))
    sets = cold_sets(lambda: (normal(rows, k), product_key_topk(scores, factors, k)[1]))
    calls = [partial(_product_key_topk_backward, grad, slots, factors) for grad, slots in sets]

    def errors() -> dict[str, float]:
        with reference_ops():
            expected = _product_key_topk_backward(sets[0][0].double(), sets[0][1], factors)
        return {"d_scores": relative_error(calls[0](), expected)}

    return Workload(calls, errors, 4e-3, scores.nbytes + rows * k * 6)
