"""Several linear layers on the same few tokens, in one launch, since launches bound a step."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.sizes import aligned_rows, ceil_div

FEW_TOKENS = 128  # past this, cuBLAS is quicker even with a launch for each layer


def starts(weights: Sequence[Tensor]) -> list[int]:
    """Each layer's first column in the joined result, and the result's width."""
    columns = [0]
    for weight in weights:
        columns.append(columns[-1] + ceil_div(weight.shape[0], 32) * 32)
    return columns


@triton.jit(do_not_specialize=["tokens"])
def _project(  # type: ignore[no-untyped-def]
    out, x, weights, biases, tokens, out_stride, x_stride, K: tl.constexpr, STARTS: tl.constexpr,
    WIDTHS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """BM tokens by BN columns for each program. Bound by the latency of reading the weights."""
    column = tl.program_id(0) * BN
    weight, bias, first, width = weights[0], biases[0], column, tl.full((), WIDTHS[0], tl.int32)
    for layer in tl.static_range(1, len(weights)):
        if column >= STARTS[layer]:
            weight, bias = weights[layer], biases[layer]
            first, width = column - STARTS[layer], tl.full((), WIDTHS[layer], tl.int32)
    i, j = tl.program_id(1).to(tl.int64) * BM + tl.arange(0, BM), first + tl.arange(0, BN)
    total = tl.full((BM, BN), 0, tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(x + i[:, None] * x_stride + k, (i[:, None] < tokens) & (k < K), 0.0)
        right = tl.load(
            weight + j[:, None].to(tl.int64) * K + k, (j[:, None] < width) & (k < K), 0.0
        )
        total = tl.dot(left, right.T, total)
    total += tl.load(bias + j, j < width, 0.0).to(tl.float32)
    out += i[:, None] * out_stride + column + tl.arange(0, BN)
    tl.store(out, total.to(out.dtype.element_ty), i[:, None] < tokens)


def project(out: Tensor, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
    (tokens, K), x = x.shape, aligned_rows(x)
    BM, BN, BK = (16, 16, 256) if tokens <= 16 else (64, 32, 128)
    with torch.cuda.device_of(out):
        _project[(out.shape[1] // BN, ceil_div(tokens, BM))](
            out, x, *(tuple(t.contiguous() for t in given) for given in (weights, biases)), tokens,
            out.stride(0), x.stride(0), K, tuple(starts(weights)), tuple(map(len, weights)),
            BM, BN, BK, num_warps=4, num_stages=4,
        )  # fmt: skip
