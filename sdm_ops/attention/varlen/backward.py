"""Plans the backward: the rows' statistics, a pass that owns the keys, and one for the queries.

On long causal documents, Hopper's pass over the keys finds the queries' gradient too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common import accumulation
from ...common.attention import HALF, Reach, Saved, for_tma, plan_row_statistics
from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.dtypes import HALVES
from ...runtime.sizes import ceil_div, next_power_of_two
from ...runtime.spec import TensorSpec
from .inputs import Gradients, SelfAttention
from .portable import varlen_backward_portable
from .reference import sink_gradients
from .tiles import in_one_row, list_tiles, most_seen

_MAX_NARROW_HEAD, _MAX_HOPPER_HEAD = 128, 256  # as WIDE in csrc/common/attention/backward_block.cuh
_WANTED_ITEMS_PER_SM = 2
_MIN_ONE_PASS_LENGTH = 4096  # of the mean document. Shorter ones do not repay its float32 sums.
_PORTABLE_COLUMNS = 128  # that a program multiplies at once, and of a gradient that it sums
_PORTABLE_PROGRAMS_PER_SM = 16


class OwnHeads(NamedTuple):
    """As in csrc/attention/varlen/backward.cu."""

    count: int  # type: ignore[assignment]
    streamed: int
    per_key_head: int


class _Operands(NamedTuple):
    """Each is `[B * T, heads, size]`."""

    q: TensorSpec
    d_out: TensorSpec
    k: TensorSpec
    v: TensorSpec
    statistics: TensorSpec


class _Pass(NamedTuple):
    """Its gradients are dK and dV, or dQ alone. Each is `[B * T, own heads, size]`."""

    heads: OwnHeads
    first: TensorSpec
    second: TensorSpec | None = None
    dq: TensorSpec | None = None  # if the pass over the keys is the only one

    @property
    def owns_keys(self) -> bool:
        return self.second is not None

    def is_long(self, x: SelfAttention[TensorSpec]) -> bool:
        """Whether a sum may need more than one stretch."""
        return (most_seen(x) + HALF) * self.heads.streamed > 2**accumulation.MAX_STRETCH_BITS


def _heads_first(x: TensorSpec) -> TensorSpec:
    return x.permute(1, 0, 2)[None]


def _documents(x: SelfAttention[TensorSpec]) -> int:
    return x.q.shape[0] if x.cu_seqlens is None else x.cu_seqlens.shape[0] - 1


def _takes_one_pass(x: SelfAttention[TensorSpec]) -> bool:
    (B, T, _, D), Dv = x.q.shape, x.v.shape[3]
    is_long = _MIN_ONE_PASS_LENGTH * _documents(x) <= B * T and not 0 <= x.window_left < T
    return x.causal and is_long and ceil_div(D, 64) == ceil_div(Dv, 64) == 2


def _query_sums(plan: PlanBuilder, x: SelfAttention[TensorSpec], dq: TensorSpec) -> dict[str, Any]:
    """The arguments that only csrc/attention/varlen/one_pass.cu takes."""
    targets = dq.shape[0] // HALF + _documents(x) + 1, dq.shape[1]
    sums = plan.empty((*targets, HALF, _MAX_NARROW_HEAD), torch.float32)
    return dict(dq=dq, query_sums=sums, counts=plan.zeros(targets, torch.int32))


def _plan_on_hopper(
    plan: PlanBuilder, x: SelfAttention[TensorSpec], operands: _Operands, own: _Pass
) -> None:
    D, Dv, workers = x.q.shape[3], x.v.shape[3], plan.card.sms
    is_wide, k_blocks, v_blocks = max(D, Dv) > _MAX_NARROW_HEAD, ceil_div(D, 64), ceil_div(Dv, 64)
    consumers = 1 if is_wide and not own.owns_keys else 2
    arguments = _query_sums(plan, x, own.dq) if own.dq else {}
    name, settings = "backward", dict(K_BLOCKS=k_blocks, V_BLOCKS=v_blocks, OWNS_KEYS=own.owns_keys)
    if own.dq:
        name, settings = "one_pass", {}
    for operand in ("q", "d_out", "k", "v"):
        arguments |= for_tma(plan, operand, _heads_first(getattr(operands, operand)))
    tiles = list_tiles(plan, x, HALF if is_wide else 2 * HALF, owns_keys=own.owns_keys)
    sums_shape = workers, 32 * (k_blocks + v_blocks), 128 * consumers
    kernel = cuda_kernel(
        f"attention/varlen/{name}.cu", f"varlen_attention_{name}", threads=128 * (consumers + 1),
        pdl=True, Value=x.q.dtype, Result=own.first.dtype, SOFTCAP=x.softcap > 0, **settings,
        MAX_STRETCH_BITS=accumulation.MAX_STRETCH_BITS, SHARED_BUDGET=plan.card.shared_bytes,
    )  # fmt: skip
    launch = kernel(
        workers, **arguments, statistics=_heads_first(operands.statistics),
        first_gradient=own.first, second_gradient=own.second, queue=tiles.queue, works=tiles.works,
        stretch_sums=plan.empty(sums_shape, torch.float32) if own.is_long(x) else None,
        heads=own.heads, reach=Reach.of(x.causal, x.window_left), key_size=D, value_size=Dv,
        scale=x.score_scale(), softcap=x.softcap,
    )  # fmt: skip
    plan.launch(launch)


def _plan_portably(
    plan: PlanBuilder, x: SelfAttention[TensorSpec], operands: _Operands, own: _Pass
) -> None:
    D, Dv = x.q.shape[3], x.v.shape[3]
    block_d, block_dv = (min(max(next_power_of_two(n), 16), _PORTABLE_COLUMNS) for n in (D, Dv))
    slices = ceil_div(max(D, Dv) if own.owns_keys else D, _PORTABLE_COLUMNS)
    lines, is_half = (64, True) if x.q.dtype in HALVES else (32, False)
    tiles = list_tiles(plan, x, lines, owns_keys=own.owns_keys)
    items = tiles.works.shape[0] * own.heads.count * slices
    q, d_out, k, v, statistics, first, second = (
        tensor and (tensor, tensor.strides[:2]) for tensor in (*operands, own.first, own.second)
    )
    launch = varlen_backward_portable(
        min(items, _PORTABLE_PROGRAMS_PER_SM * plan.card.sms), warps=4, stages=2 if is_half else 1,
        first_gradient=first, second_gradient=second, statistics=statistics,
        own_pair=(k, v) if own.owns_keys else (q, d_out),
        streamed_pair=(q, d_out) if own.owns_keys else (k, v), queue=tiles.queue,
        works=tiles.works, heads=tuple(own.heads), reach=tuple(Reach.of(x.causal, x.window_left)),
        scale=float(x.score_scale()), softcap=float(x.softcap) or None, D=D, DV=Dv, BLOCK_D=block_d,
        BLOCK_DV=block_dv, SLICES=slices, OWN=lines, STREAMED=32,
        STRETCH=2**accumulation.MAX_STRETCH_BITS if own.is_long(x) else 0,
    )  # fmt: skip
    plan.launch(launch)


def _shares_of_a_group(plan: PlanBuilder, k: TensorSpec, group: int) -> int:
    """With few tiles of keys, several blocks share a GQA group, and their sums are added."""
    items, wanted = (
        ceil_div(k.shape[0], 2 * HALF) * k.shape[1],
        _WANTED_ITEMS_PER_SM * plan.card.sms,
    )
    return next((n for n in range(1, group) if group % n == 0 and n * items >= wanted), group)


def _add_shares(out: Tensor, shares: Tensor) -> None:
    out.copy_(shares.unflatten(1, (out.shape[1], -1)).sum(2))


def plan_backward(
    plan: PlanBuilder, out: Gradients[TensorSpec], x: SelfAttention[TensorSpec],
    saved: Saved[TensorSpec],
) -> None:  # fmt: skip
    (B, T, Hq, D), (Hkv, Dv) = x.q.shape, x.v.shape[2:]
    if B * T == 0:
        if out.sinks is not None:
            plan.call(Tensor.zero_, out.sinks)
        return
    result, d_out = (plan.contiguous(plan.aligned_rows(t)) for t in (saved.out, saved.d_out))
    rows = 1, 1, B * T * Hq
    lses = (t and plan.reshape(t, *rows) for t in (saved.lse, saved.d_lse))
    in_rows: Saved[TensorSpec] = Saved._make([result.view(*rows, Dv), d_out.view(*rows, Dv), *lses])
    statistics = plan_row_statistics(plan, in_rows).view(B, T, Hq, 2)
    if out.sinks is not None:
        plan.call(sink_gradients, out.sinks, x.sinks, saved.lse, statistics[..., 1])

    tokens = (in_one_row(plan, tensor) for tensor in (x.q, d_out, x.k, x.v))
    operands = _Operands._make([*tokens, statistics.view(B * T, Hq, 2)])
    on_hopper = plan.card.is_hopper and x.q.dtype in HALVES and max(D, Dv) <= _MAX_HOPPER_HEAD
    plan_pass = _plan_on_hopper if on_hopper else _plan_portably
    dq, dk, dv = (in_one_row(plan, gradient) for gradient in (out.q, out.k, out.v))
    group, shares = Hq // Hkv, _shares_of_a_group(plan, operands.k, Hq // Hkv)
    dk_sums, dv_sums = dk, dv
    if shares > 1:
        dk_sums, dv_sums = (plan.empty((B * T, Hkv * shares, n), torch.float32) for n in (D, Dv))
    is_one_pass = on_hopper and _takes_one_pass(x)
    key_heads = OwnHeads(Hkv * shares, group // shares, shares)
    plan_pass(plan, x, operands, _Pass(key_heads, dk_sums, dv_sums, dq if is_one_pass else None))
    if shares > 1:
        plan.call(_add_shares, dk, dk_sums)
        plan.call(_add_shares, dv, dv_sums)
    if not is_one_pass:
        plan_pass(plan, x, operands, _Pass(OwnHeads(Hq, 1, group), dq))
