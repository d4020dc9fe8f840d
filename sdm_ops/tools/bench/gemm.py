"""The cases for the FP8 products, the quantisers and the layer. Results are bfloat16."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...gemm import ops
from ...gemm.linear_ops import fp8_linear
from ...runtime.backend import reference_ops
from ...runtime.dtypes import E4M3
from ...runtime.sizes import ceil_div, round_up
from ...runtime.torch_internals import grouped_mm, scaled_mm
from .case import Case, Workload, cold_sets, normal, relative_error
from .timing import COLD_BYTES, Call

PEER = "DeepGEMM 2.6.1"
BASELINES = ("cuBLAS FP8", "cuBLAS bf16", "grouped_mm", "compiled")
COLUMNS = ("us", "ceiling_share", "error")


def _is_hopper() -> bool:
    return torch.cuda.get_device_capability()[0] == 9


def _in_bfloat16(function: Callable[..., Any], *shapes: tuple[int, ...]) -> list[Call]:
    return [partial(function, *x) for x in cold_sets(lambda: tuple(normal(*s) for s in shapes))]


def _errors(call: Callable[[], Any]) -> Callable[[], dict[str, float]]:
    def errors() -> dict[str, float]:
        with reference_ops():
            expected = call()
        return {"out": relative_error(call(), expected)}

    return errors


def _operands(a: tuple[int, ...], b: tuple[int, ...], b_rows: int = 128) -> tuple[Any, ...]:
    return *ops.fp8_quantize(normal(*a)), *ops.fp8_quantize(normal(*b), b_rows)


def _cublas(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Callable[[], Tensor]:
    """cuBLAS wants rows in fours."""
    rows = torch.arange(round_up(len(a), 4), device="cuda").clamp(max=len(a) - 1)
    a, a_scale = a[rows], a_scale.T[:, rows].contiguous().T
    return lambda: scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16)


def dense(M: int, N: int, K: int) -> Workload:
    sets = cold_sets(lambda: _operands((M, K), (N, K)))
    calls = [partial(ops.fp8_gemm, *operands) for operands in sets]
    baselines: dict[str, Any] = {"cuBLAS bf16": _in_bfloat16(F.linear, (M, K), (N, K))}
    if _is_hopper():
        baselines["cuBLAS FP8"] = [_cublas(*operands) for operands in sets]
    least_bytes, operations = (M + N) * K + 2 * M * N, (E4M3, 2 * M * N * K)
    return Workload(calls, _errors(calls[0]), 2e-3, least_bytes, baselines, None, True, operations)


def _grouped(G: int, M: int, N: int, K: int) -> Workload:
    offsets = torch.arange(1, G + 1, dtype=torch.int32, device="cuda") * M
    sets = cold_sets(lambda: (*_operands((G * M, K), (G, N, K)), offsets))
    calls = [partial(ops.fp8_gemm_grouped, *operands) for operands in sets]
    least_bytes, operations = G * ((M + N) * K + 2 * M * N), (E4M3, 2 * G * M * N * K)
    baselines = {}
    if _is_hopper():  # elsewhere it may synchronise, which a graph cannot hold
        shapes = (G * M, K), (G, N, K)
        baselines["grouped_mm"] = _in_bfloat16(lambda a, b: grouped_mm(a, b.mT, offsets), *shapes)
    return Workload(calls, _errors(calls[0]), 2e-3, least_bytes, baselines, operations=operations)


def _masked(G: int, M: int, N: int, K: int) -> Workload:
    counts = torch.full((G,), M, dtype=torch.int32, device="cuda")
    least_bytes, operations = G * ((M + N) * K + 2 * M * N), (E4M3, 2 * G * M * N * K)
    sets: list[Any] = [
        (*_operands((G, 1024, K), (G, N, K)), counts, M)
        for _ in range(ceil_div(COLD_BYTES, G * N * K))
    ]
    calls = [partial(ops.fp8_gemm_masked, *operands) for operands in sets]
    errors = _errors(lambda: calls[0]()[:, :M])
    baselines = {"cuBLAS bf16": _in_bfloat16(lambda a, b: a @ b.mT, (G, M, K), (G, N, K))}
    return Workload(
        calls, errors, 2e-3, least_bytes, baselines, only_reads=True, operations=operations
    )


def _wgrad(M: int, N: int, K: int) -> Workload:
    sets = cold_sets(lambda: (normal(M, N).float(), *_operands((M, K), (N, K), 1)))

    def once() -> Tensor:
        ops.fp8_wgrad(out := sets[0][0].clone(), *sets[0][1:])
        return out

    calls, operations = [partial(ops.fp8_wgrad, *x) for x in sets], (E4M3, 2 * M * N * K)
    # In bfloat16 throughout, so it moves half the bytes of our float32 sum.
    baselines = {
        "cuBLAS bf16": _in_bfloat16(lambda out, a, b: out.addmm_(a, b.T), (M, N), (M, K), (N, K))
    }
    least_bytes = (M + N) * K + 8 * M * N
    return Workload(calls, _errors(once), 1e-3, least_bytes, baselines, operations=operations)


def _torch_quantize(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(1, (-1, 128)).unflatten(0, (-1, block_rows))
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448
    return (blocks / scale).to(E4M3).contiguous(), scale


def _quantize(block_rows: int, transposed: bool) -> Workload:
    x = normal(16384, 7168)
    arguments = x.T if transposed else x, block_rows
    call = partial(ops.fp8_quantize, *arguments)
    baseline = partial(torch.compile(_torch_quantize, dynamic=False), *arguments)
    return Workload(
        [call], _errors(lambda: call()[0]), 0.0, 3 * x.numel(), {"compiled": [baseline]}
    )


def _linear(M: int, N: int, K: int) -> Workload:
    sets = cold_sets(
        lambda: (normal(M, N), *(t.requires_grad_() for t in (normal(M, K), normal(N, K))))
    )

    def step(linear: Callable[..., Tensor], dy: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
        y = linear(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    calls, wide = ([partial(step, f, *x) for x in sets] for f in (fp8_linear, F.linear))

    def errors() -> dict[str, float]:
        with reference_ops():
            expected = calls[0]()
        return dict(zip(("y", "dx", "dw"), map(relative_error, calls[0](), expected), strict=True))

    least_bytes, operations = 4 * (M * N + M * K + N * K), (E4M3, 6 * M * N * K)
    return Workload(calls, errors, 2e-3, least_bytes, {"cuBLAS bf16": wide}, operations=operations)


# (N, K): the peer's times at M of 1, 64, 128 and 4096
_DENSE = {
    (2112, 7168): (12.6, 9.4, 10.1, 92.4),
    (4096, 7168): (14.7, 13.2, 13.7, 165.8),
    (7168, 2048): (7.7, 8.0, 9.0, 91.9),
    (7168, 16384): (43.5, 43.6, 44.1, 648.1),
    (24576, 1536): (16.9, 17.1, 18.7, 237.8),
    (32768, 512): (8.6, 9.9, 12.0, 135.4),
}
_GROUPED = {
    (_grouped, 4, 8192): (1340, 715.7),
    (_grouped, 8, 4096): (1347, 715.8),
    (_masked, 4, 256): (57.8, 35.9),
    (_masked, 32, 32): (322.4, 174.3),
}
CASES = {
    **{
        f"dense M{M} N{N} K{K}": Case(partial(dense, M, N, K), times[i], in_mean=M <= 128)
        for i, M in enumerate((1, 64, 128, 4096))
        for (N, K), times in _DENSE.items()
    },
    **{
        f"{build.__name__[1:]} G{G} M{M} N{N} K{K}": Case(partial(build, G, M, N, K), us, False)
        for (build, G, M), times in _GROUPED.items()
        for (N, K), us in zip(((4096, 7168), (7168, 2048)), times, strict=True)
    },
    "wgrad M4096 N7168 K4096": Case(partial(_wgrad, 4096, 7168, 4096), 257.0, False),
    "wgrad M7168 N2112 K4096": Case(partial(_wgrad, 7168, 2112, 4096), 137.7, False),
    "quantize 1x128": Case(partial(_quantize, 1, False)),
    "quantize 1x128 transposed": Case(partial(_quantize, 1, True)),
    "quantize 128x128": Case(partial(_quantize, 128, False)),
    "quantize 128x128 transposed": Case(partial(_quantize, 128, True)),
    "linear M4096 N7168 K4096": Case(partial(_linear, 4096, 7168, 4096)),
}
