"""Plans 16-bit linear layers on the few tokens of a decode step: csrc/common/few_rows.cu."""

from collections.abc import Sequence

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.device import Card
from ..runtime.dtypes import HALVES
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec
from ..runtime.tma import tensor_map
from .linear import Layers

_MAX_TOKENS = 16
_BLOCK_ROWS = 16
_THREADS = 256
_STAGE_BYTES = 16 * 1024
_STAGES = {1: 4, 2: 3}  # by the tiles of 8 tokens: the best in a decode step on an H100


def has_few_rows(x: TensorSpec) -> bool:
    """Whether `x [tokens, K]` suits the kernel."""
    tokens, K = x.shape
    return x.dtype in HALVES and tokens <= _MAX_TOKENS and K > 0 and K % 8 == 0


def _shared_padding(card: Card, stages: int) -> int:
    """Keeps a third block off each SM. On an H100 it made one token up to 40% slower."""
    return max(0, card.shared_bytes_each(3) - stages * _STAGE_BYTES)


def plan_few_rows(
    plan: PlanBuilder,
    out: TensorSpec,
    x: TensorSpec,
    layers: Layers[TensorSpec],
    first_columns: Sequence[int] = (0,),
) -> None:
    """Each layer's result starts at its column of `out`."""
    (tokens, K), columns = x.shape, out.shape[1]
    token_tiles, by_tma = ceil_div(tokens, 8), plan.card.is_hopper
    weights = tuple(plan.aligned_rows(plan.contiguous(weight)) for weight in layers.weights)
    none_is_copied = weights == tuple(layers.weights)  # a copy has only just been written
    kernel = cuda_kernel(
        "common/few_rows.cu",
        "few_rows_linear",
        threads=_THREADS,
        pdl=True,
        Value=x.dtype,
        DEPTH=K,
        TOKEN_TILES=token_tiles,
        STAGES=_STAGES[token_tiles],
        TMA=by_tma,
        CONSTANT_WEIGHTS=layers.constant_weights and none_is_copied,
        HAS_NORM=layers.norm_weight is not None,
        LAYERS=len(weights),
        WIDTHS=",".join(str(weight.shape[0]) for weight in weights),
        FIRST_COLUMNS=",".join(map(str, first_columns)),
    )
    launch = kernel(
        ceil_div(columns, _BLOCK_ROWS),
        _shared_padding(plan.card, _STAGES[token_tiles]),
        out=out,
        x=plan.aligned_rows(x),
        weight_maps=tuple(tensor_map(w[None], _BLOCK_ROWS) if by_tma else None for w in weights),
        weights=weights,
        biases=tuple(bias and plan.contiguous(bias) for bias in layers.biases),
        norm_weight=layers.norm_weight and plan.aligned_rows(layers.norm_weight),
        eps=layers.eps,
        residual=layers.residual,
        tokens=tokens,
        columns=columns,
    )
    plan.launch(launch)
