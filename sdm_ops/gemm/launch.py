"""Launches the FP8 kernels."""

import torch
from torch import Tensor

from ..runtime import cuda
from ..runtime.cuda import Card, Launch, kernel
from ..runtime.sizes import aligned_rows, alignment, ceil_div, leading_strides
from . import portable, tiles
from .inputs import BLOCK, Mode, Product


def _card(x: Tensor) -> Card:
    card = cuda.card(x.device)
    if card.capability < 89:
        raise NotImplementedError(
            f"sdm_ops: the FP8 ops need a GPU with FP8 tensor cores, from sm_89 on, got {card.arch}"
        )
    return card


def quantize(data: Tensor, scale: Tensor, x: Tensor, block_rows: int, pow2: bool) -> None:
    _card(x)
    batch, rows, columns = x.shape
    transposed = x.stride(1) == 1 and x.stride(2) != 1 and alignment(x.mT) == 16
    if not transposed:
        spare = data.shape[-1] - columns
        x = aligned_rows(torch.nn.functional.pad(x, (0, spare)) if spare else x)
    macros = {"Value": x.dtype, "BLOCK_ROWS": block_rows, "TRANSPOSED": transposed}
    kernel("gemm/quantize.cu", "quantize", **macros)(
        Launch(batch * ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK), 256, early=True),
        *(x, data, scale, rows, columns, data.shape[-1], pow2),
    )


def quantize_both(x: Tensor, *results: Tensor) -> None:
    """Fills the data and scales of `x [M, N]`, and then those of its transpose."""
    _card(x)
    kernel("gemm/quantize.cu", "quantize_both", Value=x.dtype, BLOCK_ROWS=1, TRANSPOSED=False)(
        Launch(2 * ceil_div(len(x), BLOCK) * ceil_div(x.shape[1], BLOCK), 256, early=True),
        *(t[None] for t in (aligned_rows(x), *results)),
        *(*x.shape, results[2].shape[1]),
    )


def _operand(x: Tensor) -> Tensor:
    return x.contiguous() if 0 in leading_strides(x) else aligned_rows(x)


def product(out: Tensor, x: Product) -> None:
    card, x = _card(out), x._replace(a=_operand(x.a), b=_operand(x.b))
    (_, M, K), N, G = x.a.shape, out.shape[-1], len(out if x.mode == Mode.OUTER else x.b)
    # The groups that share the card, and the rows that one of them is taken to have.
    groups, rows = G, min(M, x.expected_rows or M)
    if x.mode in (Mode.OFFSETS, Mode.ROW_GROUPS):
        groups = max(1, min(G, M))
        rows = ceil_div(M, groups)
    if not card.is_hopper:
        portable.product(out, x, G, rows)
        return

    steps = ceil_div(K, BLOCK * (G if x.mode == Mode.OUTER else 1))
    config = tiles.choose(card, x.mode, groups, rows, N, steps, out.itemsize)
    cluster, b_height = config.PAIR * config.SPLIT, config.WEIGHTS // config.PAIR
    most = ceil_div(M, config.TOKENS * config.PAIR) * len(out) * ceil_div(N, config.WEIGHTS)
    most += G * ceil_div(N, config.WEIGHTS) * (x.mode == Mode.OFFSETS)
    blocks = min(most, max(1, card.sms // cluster)) * cluster
    kernel(
        "gemm/gemm.cu",
        "gemm",
        **config._asdict(),
        MODE=x.mode,
        BIASED=x.bias is not None,
        ACCUMULATE=x.accumulate,
        Out=out.dtype,
        Bias=out.dtype if x.bias is None else x.bias.dtype,
        Entry=torch.int32 if x.grouping is None else x.grouping.dtype,
    )(
        Launch(blocks, 160 * config.GROUPS + 64, config.SHARED_BYTES, early=True, cluster=cluster),
        *(out, cuda.tensor_map(x.a, config.TOKENS), cuda.tensor_map(x.b, b_height)),
        *(x.a_scale, x.b_scale, x.bias, x.grouping, (M, N, K, G)),
        tiles.EARLY_BYTES // (blocks * b_height * BLOCK),
        rows <= config.TOKENS and config.PAIR == 1,
    )
