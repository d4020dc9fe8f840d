"""The cases for layers of experts, against the same in bfloat16 from PyTorch's grouped product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...gemm.layer import quantize_weight
from ...gemm.moe_ops import fp8_grouped_linear, fp8_moe
from ...runtime.dtypes import E4M3
from ...runtime.sizes import ceil_div
from ...runtime.torch_internals import grouped_mm
from .case import Case, Workload, normal, relative_error
from .mlp import FP8_TOLERANCE
from .timing import COLD_BYTES

PEER = None
BASELINES = ("bf16",)
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")
_UNEVEN_GROUPS = 1531, 7700, 2943, 5012, 610, 4097, 8190, 2685  # 32,768 rows


def _require_hopper() -> None:
    if torch.cuda.get_device_capability()[0] != 9:
        raise NotImplementedError("its baseline synchronises on any card but Hopper")


def _wide_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return grouped_mm(x, weight.mT, offsets)


def _experts(
    linear: Callable[..., Tensor], x: Tensor, w13: Tensor, w2: Tensor, ends: Tensor
) -> Any:
    gate, up = linear(x, w13, ends).chunk(2, -1)
    return linear(F.silu(gate) * up, w2, ends)


def _wide_moe(x: Tensor, ids: Tensor, weights: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(len(w13), device=x.device, dtype=ids.dtype)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    results = _experts(_wide_linear, x[order // ids.shape[1]], w13, w2, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[places.view(ids.shape)] * weights[..., None]).sum(1).to(x.dtype)


def _serve(T: int, E: int = 64, k: int = 8, K: int = 2048, width: int = 768) -> Workload:
    _require_hopper()
    wide = normal(E, 2 * width, K) * K**-0.5, normal(E, K, width) * width**-0.5
    quantized: list[Any] = [part for weight in wide for part in quantize_weight(weight)]
    expert_bytes = 3 * K * width

    # A few tokens use a few experts, so each set of inputs moves on to others.
    scores, sets = torch.randn(T, E, device="cuda"), []
    weights, ids = scores.softmax(-1).topk(k)
    if T == 1:
        ids = torch.arange(k, device="cuda")[None]
    used = len(ids.unique())
    for turn in range(ceil_div(COLD_BYTES, used * expert_bytes)):
        sets.append((normal(T, K), ((ids + turn * k) % E).int(), weights))

    compiled = torch.compile(_wide_moe, dynamic=False)
    calls = [partial(fp8_moe, *inputs, *quantized) for inputs in sets]
    baseline = [partial(compiled, *inputs, *wide) for inputs in sets]
    return Workload(
        calls=calls,
        errors=lambda: {"y": relative_error(calls[0](), baseline[0]())},
        tolerance=FP8_TOLERANCE,
        least_bytes=used * expert_bytes + 4 * T * K,
        baselines={"bf16": baseline},
        only_reads=True,
        operations=(E4M3, 2 * T * k * expert_bytes),
    )


def _train(K: int = 7168, width: int = 2048) -> Workload:
    _require_hopper()
    G, M = len(_UNEVEN_GROUPS), sum(_UNEVEN_GROUPS)
    ends = torch.tensor(_UNEVEN_GROUPS, device="cuda").cumsum(0).int()
    given = normal(M, K), normal(G, 2 * width, K) * K**-0.5, normal(G, K, width) * width**-0.5
    dy = normal(M, K)
    compiled: Callable[..., Tensor] = torch.compile(_experts, dynamic=False)

    def step(linear: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in given]
        return torch.autograd.grad(compiled(linear, *leaves, ends), leaves, dy)

    ours, wide = partial(step, fp8_grouped_linear), partial(step, _wide_linear)

    def errors() -> dict[str, float]:
        return dict(zip(("dx", "d_w13", "d_w2"), map(relative_error, ours(), wide()), strict=True))

    operations = E4M3, 18 * M * K * width
    return Workload([ours], errors, FP8_TOLERANCE, 0, {"bf16": [wide]}, operations=operations)


CASES = {
    **{f"T{T}": Case(partial(_serve, T)) for T in (1, 16, 256, 8192)},
    "T64 of 512 experts": Case(partial(_serve, 64, E=512, k=10, width=512)),
    "train": Case(_train),
}
