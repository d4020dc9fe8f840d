"""Plans the copying of whole banks into rows of a pool."""

from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec
from ..inputs import MAX_COPIED_ROWS

_MAX_RESET_WARPS = 2**24


def plan_reset(plan: PlanBuilder, pool: TensorSpec, rows: TensorSpec, bank: TensorSpec) -> None:
    P, H, S, D = pool.shape
    jobs = rows.shape[0] * H * S
    reset = cuda_kernel(
        "memory/reset.cu", "reset_rows", Bank=pool.dtype, Value=bank.dtype, Row=rows.dtype
    )
    launch = reset.over_warps(
        min(jobs, _MAX_RESET_WARPS),
        pool=pool,
        rows=rows,
        bank=bank,
        jobs=jobs,
        pool_rows=P,
        H=H,
        S=S,
        D=D,
    )
    plan.launch(launch)


def plan_copy(
    plan: PlanBuilder, pool: TensorSpec, sources: TensorSpec, targets: TensorSpec
) -> None:
    (P, H, S, D), (pairs,) = pool.shape, sources.shape
    if not pairs:
        return
    vec = pool.alignment() // pool.itemsize
    vectors_per_block = MAX_COPIED_ROWS // pairs
    copy = cuda_kernel(
        "memory/copy_rows.cu",
        "copy_rows",
        threads=256,
        Bank=pool.dtype,
        Source=sources.dtype,
        Target=targets.dtype,
        VEC=vec,
        CAPACITY=MAX_COPIED_ROWS,
    )
    launch = copy(
        ceil_div(H * S * D // vec, vectors_per_block),
        pool=pool,
        sources=sources,
        targets=targets,
        pairs=pairs,
        vectors_per_block=vectors_per_block,
        pool_rows=P,
        H=H,
        S=S,
        D=D,
    )
    plan.launch(launch)
