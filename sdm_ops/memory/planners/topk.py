"""Plans product-key top-k and its gradient."""

import math
from collections.abc import Sequence

from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import Setting, cuda_kernel
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec

_MAX_GRADIENT_TILE = 2048  # columns, whose sums a warp keeps in shared memory
_MAX_GRADIENT_ENTRIES = 512  # that a warp loads at once


def _product_key(factors: Sequence[int], k: int) -> dict[str, Setting]:
    """The macros of csrc/memory/topk/factors.cuh."""
    return {"KEPT_SLOTS": k, "FACTOR_SIZES": ",".join(map(str, factors))}


def plan_topk(
    plan: PlanBuilder,
    values: TensorSpec,
    slots: TensorSpec,
    scores: TensorSpec,
    factors: Sequence[int],
) -> None:
    # The rows keep two strides, so that a slice of a wider projection needs no copy.
    *lead, columns = scores.shape
    rows, inner_rows = math.prod(lead), lead[-1] if lead else 1
    kernel = cuda_kernel(
        "memory/topk/forward.cu",
        "product_key_topk",
        # No PDL: started early, a few blocks crowd onto the SMs that the last kernel leaves free.
        Score=scores.dtype,
        SortKey="unsigned" if scores.itemsize == 2 and math.prod(factors) <= 2**16 else "u64",
        **_product_key(factors, slots.shape[-1]),
    )
    launch = kernel.over_warps(
        rows,
        scores=plan.reshape(scores, rows // inner_rows, inner_rows, columns),
        rows=rows,
        inner_rows=inner_rows,
        values=values,
        slots=slots,
    )
    plan.launch(launch)


def plan_topk_backward(
    plan: PlanBuilder,
    d_scores: TensorSpec,
    d_values: TensorSpec,
    slots: TensorSpec,
    factors: Sequence[int],
) -> None:
    rows, k = math.prod(slots.shape[:-1]), slots.shape[-1]
    tile = min(sum(factors), _MAX_GRADIENT_TILE)
    warp_rows = min(ceil_div(32, len(factors)), _MAX_GRADIENT_TILE // tile)
    warp_rows = min(warp_rows, _MAX_GRADIENT_ENTRIES // max(k, 32))
    kernel = cuda_kernel(
        "memory/topk/backward.cu",
        "product_key_topk_backward",
        Score=d_values.dtype,
        WARP_ROWS=warp_rows,
        TILE_COLUMNS=tile,
        **_product_key(factors, k),
    )
    launch = kernel.over_warps(
        ceil_div(rows, warp_rows) * ceil_div(sum(factors), tile),
        d_values=plan.reshape(d_values, rows, k),
        slots=plan.contiguous(slots),
        rows=rows,
        d_scores=d_scores,
    )
    plan.launch(launch)
