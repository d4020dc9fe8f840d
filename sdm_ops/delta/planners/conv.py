"""Plans the short convolution."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.requests import Requests
from ...common.sequences import RequestArguments, are_short, find_sequences
from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec, dtype_or
from ..inputs import Filter

_VECTOR = 4  # channels of a thread, where the rows' alignment allows
_MIN_WALK, _MAX_WALK = 16, 128  # tokens that a thread reads
_THREADS_PER_SM = 2048  # that should have work, before their runs grow


class Runs(NamedTuple):
    """`Runs` of csrc/delta/conv/runs.cuh."""

    sequences: TensorSpec | None
    threads: int
    vectors: int
    per_row: int
    length: int
    T: int


def _settings(x: TensorSpec, parameters: Filter[TensorSpec], silu: bool) -> dict[str, Any]:
    weight, bias = parameters
    types = dict(Element=x.dtype, Weight=weight.dtype, Bias=dtype_or(bias, weight.dtype))
    return dict(types, WIDTH=weight.shape[1], SILU=silu)


def _vector(*tensors: TensorSpec) -> int:
    return _VECTOR if all(x.alignment() >= _VECTOR * x.itemsize for x in tensors) else 1


def _runs(
    plan: PlanBuilder, x: TensorSpec, sequences: TensorSpec | None, vector: int, overlap: int
) -> Runs:
    """A thread reads `overlap` tokens besides its own."""
    (B, T, C), walk = x.shape, _MAX_WALK
    while walk > _MIN_WALK and B * T * C // (vector * walk) < _THREADS_PER_SM * plan.card.sms:
        walk //= 2
    per_row = ceil_div(T, walk - overlap)
    return Runs(sequences, B * per_row * C // vector, C // vector, per_row, walk - overlap, T)


def _documents(
    plan: PlanBuilder, x: TensorSpec, cu_seqlens: TensorSpec | None
) -> TensorSpec | None:
    return cu_seqlens and find_sequences(plan, x, Requests(cu_seqlens)).of_tokens


def _plan_forward(
    plan: PlanBuilder,
    y: TensorSpec,
    x: TensorSpec,
    parameters: Filter[TensorSpec],
    sequences: TensorSpec | None,
    silu: bool,
) -> None:
    vector, settings = _vector(x), _settings(x, parameters, silu)
    runs = _runs(plan, x, sequences, vector, settings["WIDTH"] - 1)
    kernel = cuda_kernel("delta/conv/forward.cu", "conv_forward", VECTOR=vector, **settings)
    plan.launch(kernel.over_threads(runs.threads, y=y, x=x, filter=parameters, runs=runs))


def plan_conv(
    plan: PlanBuilder,
    y: TensorSpec,
    x: TensorSpec,
    parameters: Filter[TensorSpec],
    cu_seqlens: TensorSpec | None,
    silu: bool,
) -> None:
    _plan_forward(plan, y, plan.unit_stride(x), parameters, _documents(plan, x, cu_seqlens), silu)


def _sum_shares(d_weight: Tensor, d_bias: Tensor | None, shares: Tensor) -> None:
    sums = shares.sum(0)
    d_weight.copy_(sums[:-1].T)
    if d_bias is not None:
        d_bias.copy_(sums[-1])


def plan_conv_backward(
    plan: PlanBuilder,
    dx: TensorSpec,
    d_parameters: Filter[TensorSpec],
    dy: TensorSpec,
    x: TensorSpec,
    parameters: Filter[TensorSpec],
    cu_seqlens: TensorSpec | None,
    silu: bool,
) -> None:
    """Each run of tokens writes its own share of the parameters' gradients, so no sum races."""
    x, dy, (B, _, C) = plan.unit_stride(x), plan.unit_stride(dy), x.shape
    vector, settings = _vector(x, dy), _settings(x, parameters, silu)
    runs = _runs(plan, x, _documents(plan, x, cu_seqlens), vector, 2 * (settings["WIDTH"] - 1))
    shares = plan.empty((B * runs.per_row, settings["WIDTH"] + 1, C), torch.float32)
    kernel = cuda_kernel("delta/conv/backward.cu", "conv_backward", VECTOR=vector, **settings)
    arguments = dict(dx=dx, shares=shares, dy=dy, x=x, filter=parameters, runs=runs)
    plan.launch(kernel.over_threads(runs.threads, **arguments))
    plan.call(_sum_shares, *d_parameters, shares)


def plan_conv_step(
    plan: PlanBuilder,
    y: TensorSpec,
    pool: TensorSpec,
    x: TensorSpec,
    parameters: Filter[TensorSpec],
    requests: Requests[TensorSpec],
    silu: bool,
) -> None:
    """Long requests first run as in training, and then their first few tokens are done again."""
    x, (_, T, C), P = plan.unit_stride(x), x.shape, pool.shape[0]
    given, most = RequestArguments.of(x, requests, P), T
    if not are_short(T, requests):
        _plan_forward(plan, y, x, parameters, find_sequences(plan, x, requests, P).of_tokens, silu)
        most = pool.shape[1]
    settings = _settings(x, parameters, silu) | given.types()
    kernel = cuda_kernel("delta/conv/step.cu", "conv_step", State=pool.dtype, **settings)
    spans = given.count + (requests.cu_seqlens is not None)
    arguments = dict(y=y, pool=pool, x=x, filter=parameters, requests=given, most_tokens=most)
    plan.launch(kernel.over_threads(spans * C, **arguments, channels=C))
