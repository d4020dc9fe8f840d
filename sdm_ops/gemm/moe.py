"""Plans a whole layer of experts: dispatch, the two grouped products, and combine."""

from typing import NamedTuple

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.dtypes import E4M3
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec
from .dense import plan_product, require_fp8
from .inputs import BLOCK, Activation, Mode, Product, Quantized, Source
from .moe_inputs import MAX_EXPERTS, Moe
from .quantize import quantized_source

_MAX_UNSORTED_PAIRS = 1024  # up to here, counting for each pair is quicker than two more launches
_SEGMENT_PAIRS = 2048
_MAX_SEGMENTS = 64  # each block of the sort reads the counts of all
_DISPATCH_WARPS = 8
_COMBINED_COLUMNS = 1024  # by a block


class Routing(NamedTuple):
    """As in csrc/gemm/moe/routing.cuh, which explains pairs and places."""

    tokens: int
    top_k: int
    experts: int


class _Sorted(NamedTuple):
    offsets: TensorSpec  # [E]: where each expert's rows end
    places: TensorSpec  # [T * k]: each pair's row, or -1


def _plan_sort(plan: PlanBuilder, out: _Sorted, routing: Routing, ids: TensorSpec) -> None:
    segments = min(ceil_div(ids.numel(), _SEGMENT_PAIRS), _MAX_SEGMENTS)
    counts = plan.empty((segments, routing.experts), torch.int32)
    for name, results in (("count_pairs", {}), ("place_pairs", out._asdict())):
        kernel = cuda_kernel(
            "gemm/moe/sort.cu", name, threads=MAX_EXPERTS, pdl=True, ExpertId=ids.dtype
        )
        plan.launch(kernel(segments, routing=routing, ids=ids, counts=counts, **results))


def _rows_of(plan: PlanBuilder, rows: int, columns: int) -> Quantized[TensorSpec]:
    """A row's scales are neighbours, since rows are written in no order."""
    scale = plan.empty((rows, ceil_div(columns, BLOCK)), torch.float32)
    return Quantized(plan.empty((rows, columns), E4M3), scale)


def _dispatch(
    plan: PlanBuilder, routing: Routing, moe: Moe[TensorSpec]
) -> tuple[Quantized[TensorSpec], _Sorted]:
    """The tokens, quantised, with a row for each pair in order of expert."""
    pairs, K = moe.ids.numel(), moe.x.shape[1]
    order = _Sorted(plan.empty((routing.experts,), torch.int32), plan.empty((pairs,), torch.int32))
    finds_places = pairs <= _MAX_UNSORTED_PAIRS
    if not finds_places:
        _plan_sort(plan, order, routing, moe.ids)
    rows = _rows_of(plan, pairs, K)
    kernel = cuda_kernel(
        "gemm/moe/dispatch.cu",
        "dispatch",
        threads=32 * _DISPATCH_WARPS,
        pdl=True,
        ExpertId=moe.ids.dtype,
        Value=moe.x.dtype,
        FINDS_PLACES=finds_places,
    )
    launch = kernel(
        routing.tokens + finds_places * ceil_div(routing.experts, _DISPATCH_WARPS),
        routing=routing,
        ids=moe.ids,
        x=plan.aligned_rows(moe.x),
        columns=K,
        **order._asdict(),
        data=rows.data,
        scales=rows.scale,
    )
    plan.launch(launch)
    return rows, order


def _combine(
    plan: PlanBuilder,
    y: TensorSpec,
    routing: Routing,
    moe: Moe[TensorSpec],
    places: TensorSpec,
    results: TensorSpec,
) -> None:
    kernel = cuda_kernel(
        "gemm/moe/combine.cu",
        "combine",
        pdl=True,
        ExpertId=moe.ids.dtype,
        Value=y.dtype,
        Weight=moe.weights.dtype,
    )
    launch = kernel(
        routing.tokens * ceil_div(y.shape[1], _COMBINED_COLUMNS),
        routing=routing,
        ids=moe.ids,
        weights=moe.weights,
        places=places,
        results=results,
        columns=y.shape[1],
        y=y,
    )
    plan.launch(launch)


def plan_moe(plan: PlanBuilder, y: TensorSpec, moe: Moe[TensorSpec]) -> None:
    require_fp8(plan.card)
    experts, K, width = moe.down.data.shape
    routing, pairs = Routing(y.shape[0], moe.ids.shape[1], experts), moe.ids.numel()
    rows, order = _dispatch(plan, routing, moe)

    first = Product(Mode.EXPERTS, *rows, *moe.gate_up, order.offsets, max_sms=moe.max_sms)
    # The epilogue needs up's rows to start on a block of scales.
    is_fused = plan.card.is_hopper and width % BLOCK == 0
    if is_fused:
        hidden = _rows_of(plan, pairs, width)
        plan_product(plan, hidden.data, first._replace(gated_scale=hidden.scale))
    else:
        gate_up = plan.empty((pairs, 2 * width), torch.float32)
        plan_product(plan, gate_up, first)
        swiglu = Source(gate_up[:, :width], Activation.SWIGLU, gate_up[:, width:])
        hidden = quantized_source(plan, swiglu)

    results = plan.empty((pairs, K), y.dtype)
    second = Product(Mode.EXPERTS, *hidden, *moe.down, order.offsets, max_sms=moe.max_sms)
    plan_product(plan, results, second._replace(follows_gated=is_fused))
    _combine(plan, y, routing, moe, order.places, results)
