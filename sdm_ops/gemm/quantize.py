"""Plans quantising to e4m3."""

import math

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import CudaKernel, cuda_kernel
from ..runtime.dtypes import E4M3
from ..runtime.sizes import ceil_div, round_up
from ..runtime.spec import MAX_ALIGNMENT, TensorSpec
from .dense import require_fp8
from .inputs import BLOCK, ROW_MULTIPLE, Quantized, ScaleRule


def _kernel(name: str, dtype: torch.dtype, block_rows: int, column_major: bool) -> CudaKernel:
    return cuda_kernel(
        "gemm/quantize.cu",
        name,
        threads=256,
        pdl=True,
        Value=dtype,
        BLOCK_ROWS=block_rows,
        COLUMN_MAJOR=column_major,
    )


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
    launch = _kernel("quantize", x.dtype, rule.block_rows, column_major)(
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


def _scratch(plan: PlanBuilder, shape: tuple[int, ...], rule: ScaleRule) -> Quantized[TensorSpec]:
    rows, columns = shape
    scale_shape, order = rule.scale_layout(shape)
    data = plan.empty((rows, round_up(columns, ROW_MULTIPLE)), E4M3)
    return Quantized(data, plan.empty(scale_shape, torch.float32, order))


def quantized(plan: PlanBuilder, x: TensorSpec, rule: ScaleRule) -> Quantized[TensorSpec]:
    """A matrix as an operand of a product, with its rows padded to suit."""
    out = _scratch(plan, x.shape, rule)
    if 0 not in x.shape:
        plan_quantize(plan, *out, x, rule)
    return out


def quantized_with_transpose(
    plan: PlanBuilder, x: TensorSpec, rule: ScaleRule
) -> tuple[Quantized[TensorSpec], Quantized[TensorSpec]]:
    """`x [M, N]` and its transpose, each with a scale for each row, from one read."""
    require_fp8(plan.card)
    rows, columns = x.shape
    by_rows, by_columns = _scratch(plan, x.shape, rule), _scratch(plan, (columns, rows), rule)
    launch = _kernel("quantize_with_transpose", x.dtype, 1, False)(
        2 * ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK),
        x=plan.aligned_rows(x)[None],
        data=by_rows.data[None],
        scales=by_rows.scale[None],
        transposed_data=by_columns.data[None],
        transposed_scales=by_columns.scale[None],
        rows=rows,
        columns=columns,
        padded_rows=by_columns.data.shape[1],
        min_amax=rule.floor(),
    )
    plan.launch(launch)
    return by_rows, by_columns
