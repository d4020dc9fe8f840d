"""Plans several linear layers on the same few tokens as one launch, since launches bound a step."""

from typing import Any

import triton.language as tl
from torch import Tensor

from ...common.few_rows import has_few_rows, plan_few_rows
from ...common.linear import Layers
from ...runtime.builder import PlanBuilder
from ...runtime.dtypes import HALVES
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec
from ...runtime.triton_kernel import triton_kernel
from .. import reference
from ..inputs import first_columns

_MAX_TOKENS = 128  # past this, cuBLAS is quicker even with a launch for each layer


@triton_kernel(varying=["tokens"])
def fused_projection(  # type: ignore[no-untyped-def]
    out, x, weights, biases, tokens, out_stride, x_stride,
    K: tl.constexpr, FIRST_COLUMNS: tl.constexpr, WIDTHS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_M tokens by BLOCK_N columns. Bound by the latency of the weights."""
    # `out` is contiguous. Given a constant here, the compiler drops the masks and unrolls the loop
    # over K, which doubles the code that a short launch must fetch.
    tiles_across = out_stride // BLOCK_N
    column = tl.program_id(0) % tiles_across * BLOCK_N
    tile_row = tl.program_id(0) // tiles_across

    # Find the layer that has this column.
    weight = weights[0]
    bias = biases[0]
    column_in_layer = column
    width = tl.full((), WIDTHS[0], tl.int32)
    for layer in tl.static_range(1, len(weights)):
        if column >= FIRST_COLUMNS[layer]:
            weight = weights[layer]
            bias = biases[layer]
            column_in_layer = column - FIRST_COLUMNS[layer]
            width = tl.full((), WIDTHS[layer], tl.int32)

    i = tile_row.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    j = column_in_layer + tl.arange(0, BLOCK_N)
    acc = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for first_k in range(0, K, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)
        x_tile = tl.load(x + i * x_stride + k, (i < tokens) & (k < K), 0.0)
        weight_rows = weight + j[:, None].to(tl.int64) * K
        weight_tile = tl.load(weight_rows + k, (j[:, None] < width) & (k < K), 0.0)
        acc = tl.dot(x_tile, weight_tile.T, acc)
    acc += tl.load(bias + j, j < width, 0.0).to(tl.float32)
    out += i * out_stride + column + tl.arange(0, BLOCK_N)
    tl.store(out, acc.to(out.dtype.element_ty), i < tokens)


def _in_pytorch(out: Tensor, x: Tensor, *layers: Any) -> None:
    reference.project(out, x, Layers(*layers))


def _normalize(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out.copy_(reference.normalized(x, weight, eps))


def _plan_in_triton(
    plan: PlanBuilder, out: TensorSpec, x: TensorSpec, layers: Layers[TensorSpec]
) -> None:
    (tokens, K), widths = x.shape, tuple(weight.shape[0] for weight in layers.weights)
    if layers.norm_weight:
        given, x = x, plan.empty(x.shape, x.dtype)
        plan.call(_normalize, x, given, layers.norm_weight, layers.eps)
    x = plan.aligned_rows(x)
    block_m, block_n, block_k = 64, 32, 128
    launch = fused_projection(
        out.shape[1] // block_n * ceil_div(tokens, block_m),
        warps=4,
        stages=4,
        out=out,
        x=x,
        weights=tuple(map(plan.contiguous, layers.weights)),
        biases=tuple(bias and plan.contiguous(bias) for bias in layers.biases),
        tokens=tokens,
        out_stride=out.strides[0],
        x_stride=x.strides[0],
        K=K,
        FIRST_COLUMNS=tuple(first_columns(widths)),
        WIDTHS=widths,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
    plan.launch(launch)
    if layers.residual:
        plan.call(reference.add_residual, out, layers.residual)


def plan_project(
    plan: PlanBuilder, out: TensorSpec, x: TensorSpec, layers: Layers[TensorSpec]
) -> None:
    if has_few_rows(x):
        starts = first_columns([weight.shape[0] for weight in layers.weights])
        plan_few_rows(plan, out, x, layers, starts[:-1])
    elif x.dtype in HALVES and x.shape[0] <= _MAX_TOKENS:
        _plan_in_triton(plan, out, x, layers)
    else:
        plan.call(_in_pytorch, out, x, *layers)
