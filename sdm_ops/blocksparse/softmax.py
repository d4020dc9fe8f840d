"""Plans the block-sparse softmax and its gradient."""

from typing import NamedTuple

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.spec import TensorSpec
from .device_index import plan_fill_unused, table_specs
from .inputs import Layout


class SoftmaxProblem(NamedTuple):
    """As in csrc/blocksparse/softmax.cu."""

    block_rows: int
    blocks: int
    causal: int


def _plan_by_rows(
    plan: PlanBuilder,
    name: str,
    layout: Layout[TensorSpec],
    scale: float,
    causal: bool,
    **tensors: TensorSpec,
) -> None:
    sizes, y = layout.sizes, tensors["y"]
    problem = SoftmaxProblem(sizes.H * sizes.rows, sizes.blocks, causal)
    row_starts, places = table_specs(plan, layout, "row_starts", "places")
    kernel = cuda_kernel("blocksparse/softmax.cu", name, Value=y.dtype, BLOCK=sizes.block)
    launch = kernel.over_warps(
        y.shape[0] * problem.block_rows * sizes.block,
        **tensors,
        row_starts=row_starts,
        places=places,
        problem=problem,
        scale=scale,
    )
    plan.launch(launch)
    plan_fill_unused(plan, tensors.get("dx", y), layout)


def plan_softmax(
    plan: PlanBuilder,
    y: TensorSpec,
    x: TensorSpec,
    layout: Layout[TensorSpec],
    scale: float,
    causal: bool,
) -> None:
    _plan_by_rows(plan, "blocksparse_softmax", layout, scale, causal, y=y, x=plan.aligned_rows(x))


def plan_softmax_backward(
    plan: PlanBuilder,
    dx: TensorSpec,
    y: TensorSpec,
    dy: TensorSpec,
    layout: Layout[TensorSpec],
    scale: float,
    causal: bool,
) -> None:
    y, dy = plan.aligned_rows(y), plan.aligned_rows(dy)
    _plan_by_rows(plan, "blocksparse_softmax_backward", layout, scale, causal, dx=dx, y=y, dy=dy)
