"""The gated delta rule's examples."""

import torch

from .example import BF16, F16, F32, Arguments, Draw, example

_OTHER_HEADS: list[Arguments] = [
    dict(K=256, V=256, dtype=F32),
    dict(K=256, V=256),
    dict(K=48, V=16, dtype=F16),
]


def _tokens(
    draw: Draw, B: int, T: int, Hk: int, Hv: int, K: int, V: int, dtype: torch.dtype
) -> Arguments:
    return {
        "q": draw.normal(dtype, B, T, Hk, K),
        "k": draw.normal(dtype, B, T, Hk, K),
        "v": draw.normal(dtype, B, T, Hv, V),
        "g": draw.uniform(F32, B, T, Hv, low=-0.1, high=0.0),
        "beta": draw.uniform(dtype, B, T, Hv),
        "normalize_qk": True,
    }


@example(
    {}, dict(B=8, T=4096), differentiable=["q", "k", "v", "g", "beta", "state"],
    other_sizes=_OTHER_HEADS,
)  # fmt: skip
def gated_delta_scan(
    draw: Draw, B: int = 1, T: int = 8192, Hk: int = 16, Hv: int = 32, K: int = 128, V: int = 128,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    return _tokens(draw, B, T, Hk, Hv, K, V, dtype) | {"state": draw.normal(F32, B, Hv, K, V)}


@example(other_sizes=_OTHER_HEADS)
def gated_delta_step(
    draw: Draw, B: int = 64, T: int = 1, Hk: int = 16, Hv: int = 32, K: int = 128, V: int = 128,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    requests = {"pool": draw.normal(F32, 2 * B + 1, Hv, K, V), "rows": draw.distinct(2 * B + 1, B)}
    return requests | _tokens(draw, B, T, Hk, Hv, K, V, dtype)


@example(differentiable=["x", "weight", "bias"], other_sizes=[dict(C=35, width=2, dtype=F32)])
def causal_conv1d(
    draw: Draw, B: int = 1, T: int = 32768, C: int = 8192, width: int = 4, dtype: torch.dtype = BF16
) -> Arguments:
    parameters = {"weight": draw.normal(dtype, C, width, std=0.5), "bias": draw.normal(dtype, C)}
    return {"x": draw.normal(dtype, B, T, C), **parameters, "silu": True}


@example()
def causal_conv1d_step(
    draw: Draw, B: int = 64, T: int = 1, C: int = 8192, width: int = 4, dtype: torch.dtype = BF16
) -> Arguments:
    pool = draw.normal(dtype, 2 * B + 1, width - 1, C)
    requests = {"pool": pool, "rows": draw.distinct(2 * B + 1, B)}
    return requests | causal_conv1d(draw, B, T, C, width, dtype)


@example()
def _gated_delta_drafts(
    draw: Draw, B: int = 64, T: int = 4, Hk: int = 16, Hv: int = 32, K: int = 128, V: int = 128,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    targets = draw.distinct(B * T + 1, B * T).view(B, T)
    requests = {"rows": targets[:, 1].clone(), "targets": targets.clone(), "pad_row": 0}
    requests |= {
        "pool": draw.normal(F32, B * T + 1, Hv, K, V),
        "cu_seqlens": draw.steps(B + 1, 0, T),
    }
    return requests | _tokens(draw, 1, B * T, Hk, Hv, K, V, dtype)


@example()
def _delta_gates(
    draw: Draw, tokens: int = 64, heads: int = 32, dtype: torch.dtype = BF16
) -> Arguments:
    logits = {name: draw.normal(dtype, tokens, heads, std=5.0) for name in "ab"}
    return logits | {name: draw.normal(F32, heads) for name in ("A_log", "dt_bias")}


@example(differentiable=["y", "gate", "weight"])
def _gated_norm(
    draw: Draw, tokens: int = 8192, heads: int = 32, V: int = 128, dtype: torch.dtype = BF16
) -> Arguments:
    rows = {name: draw.normal(dtype, tokens, heads, V) for name in ("y", "gate")}
    return rows | {"weight": draw.normal(dtype, V), "eps": 1e-6}
