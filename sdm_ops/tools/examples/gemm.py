"""The FP8 examples."""

import torch

from ...gemm.inputs import ScaleRule
from ...runtime.dtypes import E4M3
from .example import BF16, F32, Arguments, Draw, example


def _operand(draw: Draw, name: str, block_rows: int, *shape: int) -> Arguments:
    scale_shape, _ = ScaleRule(block_rows).scale_layout(shape)
    return {
        name: draw.uniform(E4M3, *shape, low=-200, high=200),
        f"{name}_scale": draw.uniform(F32, *scale_shape, low=0.002, high=0.012),
    }


@example()
def fp8_quantize(
    draw: Draw, M: int = 4096, K: int = 7168, block_rows: int = 1, transposed: bool = False,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    x = draw.normal(dtype, K, M).T if transposed else draw.normal(dtype, M, K)
    return {"x": x, "block_rows": block_rows}


@example(dict(M=3), {})
def fp8_gemm(
    draw: Draw, M: int = 4096, N: int = 4096, K: int = 7168, dtype: torch.dtype = BF16
) -> Arguments:
    return _operand(draw, "a", 1, M, K) | _operand(draw, "b", 128, N, K) | {"out_dtype": dtype}


@example({}, dict(row_groups=True))
def fp8_gemm_grouped(
    draw: Draw, G: int = 8, M: int = 32768, N: int = 4096, K: int = 7168, row_groups: bool = False
) -> Arguments:
    operands = _operand(draw, "a", 1, M, K) | _operand(draw, "b", 128, G, N, K)
    if row_groups:
        return operands | {"row_groups": draw.steps(M, 0, 1) // 128 % G}
    return operands | {"offsets": draw.steps(G, M // G, M // G)}


@example()
def fp8_gemm_masked(
    draw: Draw, G: int = 32, M: int = 1024, N: int = 4096, K: int = 7168, expected_rows: int = 32
) -> Arguments:
    operands = _operand(draw, "a", 1, G, M, K) | _operand(draw, "b", 128, G, N, K)
    return operands | {
        "counts": draw.steps(G, min(M, expected_rows)),
        "expected_rows": expected_rows,
    }


@example()
def fp8_wgrad(
    draw: Draw, M: int = 4096, N: int = 7168, K: int = 4096, G: int | None = None
) -> Arguments:
    operands = _operand(draw, "a", 1, M, K) | _operand(draw, "b", 1, N, K)
    if G is None:
        return {"out": draw.normal(F32, M, N), **operands}
    group_size = K // G // 128 * 128
    offsets = draw.steps(G, group_size, group_size)
    return {"out": draw.normal(F32, G, M, N), **operands, "offsets": offsets}


@example(differentiable=["x", "weight", "bias"])
def fp8_linear(
    draw: Draw, M: int = 4096, N: int = 7168, K: int = 4096, dtype: torch.dtype = BF16
) -> Arguments:
    return {"x": draw.normal(dtype, M, K), "weight": draw.normal(dtype, N, K)}


@example(differentiable=["x", "bias"])
def _quantize_fp8_gemm(draw: Draw, M: int = 3, N: int = 4096, K: int = 4096) -> Arguments:
    weight, scale = _operand(draw, "weight", 128, N, K).values()
    return {"x": draw.normal(BF16, M, K), "weight": weight, "weight_scale_inv": scale, "bias": None}


@example(dict(M=3))
def fp8_gemm_out(draw: Draw, M: int = 4096, N: int = 4096, K: int = 7168) -> Arguments:
    operands = _operand(draw, "a", 1, M, K) | _operand(draw, "b", 128, N, K)
    return {"out": draw.normal(BF16, M, N), **operands}


@example()
def fp8_gemm_grouped_out(
    draw: Draw, G: int = 8, M: int = 32768, N: int = 4096, K: int = 7168
) -> Arguments:
    return {"out": draw.normal(BF16, M, N), **fp8_gemm_grouped(draw, G, M, N, K)}


@example()
def fp8_gemm_masked_out(
    draw: Draw, G: int = 32, M: int = 1024, N: int = 4096, K: int = 7168, expected_rows: int = 32
) -> Arguments:
    return {"out": draw.normal(BF16, G, M, N), **fp8_gemm_masked(draw, G, M, N, K, expected_rows)}


@example({}, dict(M=16, fp8=False, constant_weights=True), dict(swiglu=True, constant_weights=True))
def fused_linear(
    draw: Draw, M: int = 1, N: int = 4096, K: int = 4096, fp8: bool = True, swiglu: bool = False,
    constant_weights: bool = False,
) -> Arguments:  # fmt: skip
    """With RMSNorm, unless with SwiGLU."""
    arguments = {"x": draw.normal(BF16, M, K), "weight": draw.normal(BF16, N, K, std=K**-0.5)}
    if fp8:
        arguments |= _quantize_fp8_gemm(draw, M, N, K)
    before = {"up": draw.normal(BF16, M, K)} if swiglu else {"norm_weight": draw.normal(BF16, K)}
    after = {"residual": draw.normal(BF16, M, N)}
    return arguments | before | after | {"constant_weights": constant_weights}


@example(differentiable=["x", "weight"])
def fp8_grouped_linear(
    draw: Draw, G: int = 8, M: int = 32768, N: int = 4096, K: int = 7168, dtype: torch.dtype = BF16
) -> Arguments:
    return {
        "x": draw.normal(dtype, M, K),
        "weight": draw.normal(dtype, G, N, K),
        "offsets": draw.steps(G, M // G, M // G),
    }


@example(dict(T=1), {})
def fp8_moe(
    draw: Draw, T: int = 8192, E: int = 64, k: int = 8, K: int = 2048, width: int = 768,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    return {
        "x": draw.normal(dtype, T, K, std=K**-0.5),
        "topk_ids": draw.distinct(E, T, k),
        "topk_weights": draw.uniform(F32, T, k),
        **_operand(draw, "w13", 128, E, 2 * width, K),
        **_operand(draw, "w2", 128, E, K, width),
    }
