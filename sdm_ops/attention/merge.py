"""Plans the merge of partial attention results."""

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec

# Rows are shared among no more than this many, since even an idle block takes time to start.
_MAX_WARPS = 8192
_LISTED_WARPS_PER_SM = 32  # which all run at once, and mostly find the list empty


def plan_merge(
    plan: PlanBuilder,
    out: TensorSpec,
    lse: TensorSpec,
    parts: TensorSpec,
    lses: TensorSpec,
    splits: TensorSpec | None = None,
    listed: TensorSpec | None = None,
    lanes: int = 32,
) -> None:
    """`splits` says which parts each token has, or each of those that are `listed`.

    Each group of `lanes` lanes takes some of the parts.
    """
    count, tokens, heads, size = parts.shape
    parts = plan.unit_stride(parts)
    vec = min(parts.alignment() // parts.itemsize, out.alignment() // out.itemsize)
    warps_per_row = max(1, min(ceil_div(size, lanes * vec), _MAX_WARPS // (tokens * heads)))
    warps = tokens * heads * warps_per_row
    merge = cuda_kernel(
        "attention/merge.cu",
        "merge_attention",
        pdl=True,
        Part=parts.dtype,
        Result=out.dtype,
        VEC=vec,
    )
    launch = merge.over_warps(
        min(warps, _LISTED_WARPS_PER_SM * plan.card.sms) if listed else warps,
        parts=parts,
        lses=lses,
        token_splits=splits,
        listed=listed,
        out=out,
        lse=lse,
        count=count,
        tokens=tokens,
        heads=heads,
        size=size,
        lanes=lanes,
        warps_per_row=warps_per_row,
    )
    plan.launch(launch)
