"""Plans quantising to e4m3."""

import math

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.dtypes import E4M3
from ..runtime.sizes import ceil_div, round_up
from ..runtime.spec import MAX_ALIGNMENT, TensorSpec, dtype_or
from .dense import require_fp8
from .inputs import ACTIVATIONS, BLOCK, ROW_MULTIPLE, Activation, Quantized, ScaleRule, Source

_THREADS = 256
_SPAN = 2048  # the columns of a block of quantize_rows.cu


def _as_matrices(plan: PlanBuilder, x: TensorSpec, one_matrix: bool) -> TensorSpec:
    """`[batch, rows, columns]`."""
    if len(x.shape) == 2:
        return x[None]
    if one_matrix:
        return plan.reshape(x, 1, math.prod(x.shape[:-1]), x.shape[-1])
    return plan.reshape(x, math.prod(x.shape[:-2]), *x.shape[-2:])


def plan_quantize(
    plan: PlanBuilder, data: TensorSpec, scale: TensorSpec, x: TensorSpec, rule: ScaleRule
) -> None:
    """The rows of `data` may be longer than those of `x`, and then end in zeros."""
    require_fp8(plan.card)
    one_matrix = len(x.shape) < 3 or (rule.block_rows == 1 and x.strides[-1] == 1)
    x = _as_matrices(plan, x, one_matrix)
    batch, rows, columns = x.shape
    column_major = x.strides[1] == 1 and x.strides[2] != 1 and x.mT.alignment() == MAX_ALIGNMENT
    if not column_major:
        x = plan.aligned_rows(plan.pad(x, -1, data.shape[-1]))
    kernel = cuda_kernel(
        "gemm/quantize.cu",
        "quantize",
        threads=_THREADS,
        pdl=True,
        Value=x.dtype,
        BLOCK_ROWS=rule.block_rows,
        COLUMN_MAJOR=column_major,
    )
    launch = kernel(
        batch * ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK),
        x=x,
        data=_as_matrices(plan, data, one_matrix),
        scales=_as_matrices(plan, scale, one_matrix),
        rows=rows,
        columns=columns,
        padded_columns=data.shape[-1],
        min_amax=rule.floor(),
        pow2=rule.pow2,
    )
    plan.launch(launch)


def scratch(
    plan: PlanBuilder, shape: tuple[int, ...], rule: ScaleRule = ACTIVATIONS
) -> Quantized[TensorSpec]:
    """Room for an operand of a product, with its rows padded to suit."""
    scale_shape, order = rule.scale_layout(shape)
    data = plan.empty((*shape[:-1], round_up(shape[-1], ROW_MULTIPLE)), E4M3)
    return Quantized(data, plan.empty(scale_shape, torch.float32, order))


def quantized(
    plan: PlanBuilder, x: TensorSpec, rule: ScaleRule = ACTIVATIONS
) -> Quantized[TensorSpec]:
    out = scratch(plan, x.shape, rule)
    if 0 not in x.shape:
        plan_quantize(plan, *out, x, rule)
    return out


def _like(plan: PlanBuilder, operand: TensorSpec, x: TensorSpec) -> TensorSpec:
    """A matrix like `x`, or one row that stands for all."""
    return plan.aligned_rows(operand).expand(*x.shape)


def quantized_source(plan: PlanBuilder, source: Source[TensorSpec]) -> Quantized[TensorSpec]:
    """A matrix, or RMSNorm or SwiGLU of it, with a scale for each row."""
    x, activation, second, _, eps = source
    if second is None or 0 in x.shape:
        return quantized(plan, x)
    require_fp8(plan.card)
    (rows, columns), out = x.shape, scratch(plan, x.shape)
    kernel = cuda_kernel(
        "gemm/quantize_rows.cu",
        "normalize_or_gate",
        threads=_THREADS,
        pdl=True,
        ACTIVATION=activation,
        Value=x.dtype,
        Second=second.dtype,
    )
    launch = kernel(
        rows * (1 if activation is Activation.RMS_NORM else ceil_div(columns, _SPAN)),
        x=plan.aligned_rows(x),
        second=_like(plan, second, x),
        data=out.data,
        scales=out.scale,
        columns=columns,
        eps=eps,
    )
    plan.launch(launch)
    return out


def plan_quantize_both(
    plan: PlanBuilder,
    by_rows: Quantized[TensorSpec] | None,
    by_columns: Quantized[TensorSpec],
    source: Source[TensorSpec],
    offsets: TensorSpec | None,
) -> TensorSpec | None:
    """A matrix and its transpose, each with a scale for each row, from one read.

    With `offsets`, each group starts on a new block in the transpose, and their ends are returned.
    """
    require_fp8(plan.card)
    x, activation, second, third, _ = source
    (rows, columns), tiles_down = x.shape, by_columns.scale.shape[1]
    settings = {
        "ACTIVATION": activation,
        "Value": x.dtype,
        "Second": dtype_or(second, x.dtype),
        "Third": dtype_or(third, x.dtype),
        "Offset": dtype_or(offsets, torch.int32),
    }
    ranges = ends = None
    if offsets:
        ranges, ends = (plan.empty(s, torch.int32) for s in ((tiles_down, 2), offsets.shape))
        align = cuda_kernel(
            "gemm/quantize_both.cu", "align_groups", threads=32, pdl=True, **settings
        )
        sizes = {"groups": offsets.shape[0], "rows": rows, "tiles": tiles_down}
        plan.launch(align(1, offsets=offsets, **sizes, ranges=ranges, aligned_ends=ends))

    kernel = cuda_kernel(
        "gemm/quantize_both.cu", "quantize_both", threads=_THREADS, pdl=True, **settings
    )
    is_gradient = activation is Activation.SWIGLU_BACKWARD
    launch = kernel(
        tiles_down * ceil_div(columns, BLOCK),
        x=plan.aligned_rows(x),
        second=second and _like(plan, second, x),
        third=third and (_like(plan, third, x) if is_gradient else third),
        ranges=ranges,
        data=by_rows and by_rows.data,
        scales=by_rows and by_rows.scale,
        transposed_data=by_columns.data,
        transposed_scales=by_columns.scale,
        rows=rows,
        columns=columns,
        padded_rows=by_columns.data.shape[1],
    )
    plan.launch(launch)
    return ends
