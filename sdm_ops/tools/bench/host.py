"""The cases for the host's time: one eager call on small tensors, beside one of PyTorch's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import sdm_ops

from ...runtime.backend import executor_for, reference_ops
from ..examples import EXAMPLES, Draw
from . import memory, timing
from .case import Case, Workload, normal, relative_error
from .timing import HOST_CALLS, HOST_RUNS, Call

PEER = None
BASELINES = ("F.linear", "SDPA")
COLUMNS = ("us", "error")
_CALLS = HOST_RUNS * HOST_CALLS
_ROWS, _WIDTH = 16, 1024
_MOST_ROWS = _ROWS + _CALLS

# From a number of rows, tokens or requests to a call. Its tensors are views, made beforehand.
_Sized = Callable[[int], Call]


def _example(op: str, by_row: str, **options: Any) -> _Sized:
    """`by_row` names the arguments whose first dimension is cut to size."""
    arguments = EXAMPLES[op].make(Draw("cuda"), **options)

    def sized(rows: int) -> Call:
        given = (x[:rows] if name in by_row.split() else x for name, x in arguments.items())
        return partial(getattr(sdm_ops, op), *given)

    return sized


def _gemm() -> _Sized:
    x, weight = normal(_MOST_ROWS, _WIDTH), sdm_ops.fp8_quantize(normal(_WIDTH, _WIDTH), 128)
    return lambda rows: partial(sdm_ops.fp8_gemm, *sdm_ops.fp8_quantize(x[:rows]), *weight)


def _dsd() -> _Sized:
    layout = sdm_ops.BlockLayout(torch.ones(1, 4, 4, dtype=torch.bool, device="cuda").tril(), 64)
    values, b = normal(1, layout.nnz, 64, 64), normal(1, 1, 256, 8 * _MOST_ROWS)
    return lambda rows: partial(sdm_ops.blocksparse_dsd, values, b[..., : 8 * rows], layout)


def _frozen_layer() -> _Sized:
    x, weight = normal(_MOST_ROWS, _WIDTH), sdm_ops.fp8_quantize(normal(_WIDTH, _WIDTH), 128)
    layer = sdm_ops.FP8Linear.from_quantized(*weight)
    return lambda rows: partial(layer, x[:rows])


def _linear() -> Call:
    return partial(F.linear, normal(_ROWS, _WIDTH), normal(_WIDTH, _WIDTH))


def _sdpa() -> Call:
    keys = normal(1, 8, 128, 128)
    return partial(F.scaled_dot_product_attention, normal(1, 8, 1, 128), keys, keys)


def _without_gradients(calls: Any, sustained: bool) -> float:
    executor: Any = executor_for(normal(1))
    executor.plans.clear()  # so that a new size is new
    with torch.no_grad():
        return timing.on_host(calls, sustained)


def _result(call: Any) -> torch.Tensor:
    """The first output, or else the first argument. A mutated one is copied first."""
    mutates = call.func in (sdm_ops.append_kv, sdm_ops.memory_step)
    first = call.args[0].clone() if mutates else call.args[0]
    result = call.func(first, *call.args[1:])
    return first if result is None else result[0] if isinstance(result, tuple) else result


def _workload(make: Callable[[], _Sized], baseline: str, new_sizes: bool) -> Workload:
    sized = make()

    def errors() -> dict[str, float]:
        with reference_ops():
            expected = _result(sized(_ROWS))
        return {"out": relative_error(_result(sized(_ROWS)), expected)}

    # No size comes twice. The best run is one in which no kernel is compiled.
    sizes = range(_ROWS + 1, _MOST_ROWS + 1)
    calls = [sized(rows) for rows in sizes] if new_sizes else [sized(_ROWS)] * _CALLS
    baselines = {baseline: [_sdpa() if baseline == "SDPA" else _linear()] * _CALLS}
    return Workload(calls, errors, 7e-3, baselines=baselines, timer=_without_gradients)


def _training_step() -> Workload:
    work = memory.CASES["train flagship"].build()
    return Workload([work.calls[0]] * HOST_RUNS, work.errors, work.tolerance, timer=timing.on_host)


_STEP_ARGUMENTS = "rows k_idx k v beta g q_idx q"
_OPS: dict[str, Callable[[], _Sized]] = {
    "fp8_gemm": _gemm,
    "fp8_quantize": partial(_example, "fp8_quantize", "x", M=_MOST_ROWS, K=_WIDTH),
    "append_kv": partial(_example, "append_kv", "k v slots", tokens=_MOST_ROWS),
    "product_key_topk": partial(_example, "product_key_topk", "scores", rows=_MOST_ROWS),
    "blocksparse_dsd": _dsd,
    "memory_step": partial(_example, "memory_step", _STEP_ARGUMENTS, B=_MOST_ROWS, S=64, D=64),
    "FP8Linear": _frozen_layer,
    "paged_attention": partial(
        _example, "paged_attention", "q page_table seq_lens", B=_MOST_ROWS, length=32
    ),
}
CASES = {
    **{
        name + suffix: Case(
            partial(_workload, make, "SDPA" if name == "paged_attention" else "F.linear", new_sizes)
        )
        for suffix, new_sizes in (("", False), (" new sizes", True))
        for name, make in _OPS.items()
    },
    "train flagship": Case(_training_step),
}
