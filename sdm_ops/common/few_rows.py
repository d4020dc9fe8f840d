"""Plans 16-bit linear layers on the few tokens of a decode step: csrc/common/few_rows.cu."""

from collections.abc import Sequence

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.dtypes import HALVES
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec

_MAX_TOKENS = 16
_BLOCK_ROWS = 16


def has_few_rows(x: TensorSpec) -> bool:
    """Whether `x [tokens, K]` suits the kernel."""
    tokens, K = x.shape
    return x.dtype in HALVES and tokens <= _MAX_TOKENS and K > 0 and K % 8 == 0


def plan_few_rows(
    plan: PlanBuilder,
    out: TensorSpec,
    x: TensorSpec,
    weights: Sequence[TensorSpec],
    biases: Sequence[TensorSpec | None],
    first_columns: Sequence[int] = (0,),
    norm: tuple[TensorSpec, float] | None = None,
    residual: TensorSpec | None = None,
) -> None:
    """Each layer's result starts at its column of `out`. `norm` is RMSNorm's weight and eps."""
    (tokens, K), columns = x.shape, out.shape[1]
    blocks = ceil_div(columns, _BLOCK_ROWS)
    warps = 4 if blocks > 2 * plan.card.sms else 8  # enough loads in flight for each SM
    kernel = cuda_kernel(
        "common/few_rows.cu",
        "few_rows_linear",
        threads=32 * warps,
        pdl=True,
        Value=x.dtype,
        WARPS=warps,
        TOKEN_TILES=ceil_div(tokens, 8),
        HAS_NORM=norm is not None,
        LAYERS=len(weights),
        WIDTHS=",".join(str(weight.shape[0]) for weight in weights),
        FIRST_COLUMNS=",".join(map(str, first_columns)),
    )
    launch = kernel(
        blocks,
        out=out,
        x=plan.aligned_rows(x),
        weights=tuple(plan.aligned_rows(plan.contiguous(weight)) for weight in weights),
        biases=tuple(bias and plan.contiguous(bias) for bias in biases),
        norm_weight=norm and plan.aligned_rows(norm[0]),
        eps=norm[1] if norm else 0.0,
        residual=residual,
        tokens=tokens,
        K=K,
        columns=columns,
    )
    plan.launch(launch)
