"""What the families that train attention share, as csrc/common/attention does."""

import dataclasses
import math
from typing import Any, Generic, NamedTuple

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorLike, TensorSpec
from ..runtime.tma import tensor_map

HALF = 64  # lines, as in halves.cuh
_MAX_BATCHES = 2**30  # of a tensor map
_STATISTICS_ROWS = 32  # of a block
_ANY_DISTANCE = 2**31 - 1


class Saved(NamedTuple, Generic[TensorLike]):
    """Attention's results, and their gradients."""

    out: TensorLike
    d_out: TensorLike
    lse: TensorLike
    d_lse: TensorLike | None


class BatchSteps(NamedTuple):
    """As in halves.cuh."""

    z: int
    head: int


class Reach(NamedTuple):
    """As in gradients.cuh: a query sees the keys that lie this far before it."""

    nearest: int
    farthest: int

    @classmethod
    def of(cls, causal: bool, window_left: int = -1) -> "Reach":
        farthest = _ANY_DISTANCE if window_left < 0 else min(window_left, _ANY_DISTANCE)
        return cls(0 if causal else -_ANY_DISTANCE, farthest)


def for_tma(plan: PlanBuilder, name: str, x: TensorSpec) -> dict[str, Any]:
    """`x [Z, H, rows, size]` as a kernel's arguments.

    The map's one batch dimension steps by what divides both leading strides.
    """
    Z, H, rows, size = x.shape
    leading = x.strides[0] * (Z > 1), x.strides[1] * (H > 1)
    unit = math.gcd(*leading) or max(rows, 1) * size
    steps = BatchSteps(*(stride // unit for stride in leading))
    batches = (Z - 1) * steps.z + (H - 1) * steps.head + 1
    if batches > _MAX_BATCHES or (rows > 1 and not x.strides[2]):
        return for_tma(plan, name, plan.clone(x))
    matrices = x.as_strided((batches, rows, size), (unit, *x.strides[2:]))
    return {name: tensor_map(matrices, HALF), f"{name}_steps": steps}


def plan_row_statistics(
    plan: PlanBuilder, saved: Saved[TensorSpec], inside: TensorSpec | None = None
) -> TensorSpec:
    """`[Z, H, rows, 2]`: each query's lse in powers of two, and its delta. Rows must be aligned.

    With `inside`, they take the first bytes of that tensor's rows, and no memory of their own.
    """
    Z, heads, rows, size = saved.out.shape
    shape = Z, heads, rows, 2
    if inside is None:
        statistics = plan.empty(shape, torch.float32)
    else:
        strides = (*(stride * inside.itemsize // 4 for stride in inside.strides[:3]), 1)
        statistics = dataclasses.replace(inside, shape=shape, strides=strides, dtype=torch.float32)
    kernel = cuda_kernel(
        "common/attention/row_statistics.cu",
        "row_statistics",
        threads=256,
        pdl=True,
        Value=saved.out.dtype,
    )
    sizes = dict(heads=heads, rows=rows, size=size)
    blocks = Z * heads * ceil_div(rows, _STATISTICS_ROWS)
    plan.launch(kernel(blocks, **saved._asdict(), statistics=statistics, **sizes))
    return statistics
