"""The memory ops. docs/memory.md is their reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.linear import Layers
from ..common.requests import Requests, check_requests
from ..runtime.autograd import Formula
from ..runtime.call import Call
from ..runtime.op import LIBRARY, define, op
from . import inputs, reference
from .inputs import Cotangents, Gradients, Residuals, Tokens, Writes
from .planners.project import plan_project
from .planners.scan import plan_scan, plan_scan_backward
from .planners.step import plan_step
from .planners.tiles import operand_dtype
from .planners.topk import plan_topk, plan_topk_backward


def _save_for_topk(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.factors = arguments[1]
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)


def _topk_gradients(ctx: Any, d_values: Tensor | None, _: None) -> tuple[Tensor, ...]:
    if d_values is None:
        return ()
    return (_product_key_topk_backward(d_values, ctx.saved_tensors[0], ctx.factors),)


@op(gradients=Formula(_save_for_topk, _topk_gradients))
def product_key_topk(
    call: Call, scores: Tensor, factors: Sequence[int], k: int
) -> tuple[Tensor, Tensor]:
    """The exact best `k` slots of a product key.

    A slot is one column of every factor, numbered row-major, and scores the sum of theirs. Ties
    fall as in the published layer, and NaN counts as `-inf`.

    Args:
        scores: `[..., sum(factors)]`, bfloat16, float16 or float32: each factor's columns in turn.
        factors: The factors' sizes, whose product is at most 2^31.
        k: From 1 to 256.

    Returns:
        `values [..., k]`, which is differentiable, and int32 `slots [..., k]`, in ascending order
        of slot.

    Raises:
        ValueError: For a wrong shape, `factors` or `k`.
        TypeError: For a wrong dtype.

    Example:
        >>> product_key_topk(torch.tensor([0.0, 1.0, 30.0, 10.0, 20.0]), [2, 3], 2)
        (tensor([30., 31.]), tensor([0, 3], dtype=torch.int32))
    """
    inputs.check_topk(call.check, scores, factors, k)
    shape = (*scores.shape[:-1], k)
    values, slots = call.empty(shape, scores.dtype), call.empty(shape, torch.int32)
    call.fill(reference.topk, plan_topk, values, slots, scores, factors)
    return values, slots


@op(title="product_key_topk's backward")
def _product_key_topk_backward(
    call: Call, d_values: Tensor, slots: Tensor, factors: Sequence[int]
) -> Tensor:
    d_scores = call.empty((*d_values.shape[:-1], sum(factors)), d_values.dtype)
    call.fill(reference.topk_backward, plan_topk_backward, d_scores, d_values, slots, factors)
    return d_scores


def memory_scan(
    bank: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None = None,
    return_bank: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs the sparse gated delta rule over whole sequences, for training.

    It changes nothing, and is differentiable in all its floats. For each token and head::

        M[k_idx] *= exp(g)
        M[k_idx] += k * beta * (v - k @ M[k_idx])
        y = q @ M[q_idx]

    Args:
        bank: The initial `M`: `[H, S, D]` for all rows, or `[B, H, S, D]`, in `v`'s dtype or a
            wider one.
        k_idx: `[B, T, H, W]`, int32 or int64: the distinct slots that a token writes, up to 256.
        k: `[B, T, H, W]`. Floats are bfloat16, float16 or float32.
        v: `[B, T, H, D]`.
        beta: `[B, T, H]`.
        g: The log-decay, at most 0: `[B, T, H]`, or `[B, T, H, W]` for one for each write.
        q_idx: `[B, T, H, R]`: the slots that it then reads, up to 256.
        q: `[B, T, H, R]`.
        cu_seqlens: `[N + 1]`: packs documents into one row, each starting from `bank`. Tokens past
            the last offset are padding.
        return_bank: Whether to return the final banks. It does not go with `cu_seqlens`.

    Returns:
        `y`, like `v`, and `final_bank [B, H, S, D]`, which is empty without `return_bank`.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for a bad index value. On a GPU a
            bad index value makes its rows NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> slot, one = torch.zeros(1, 3, 1, 1, dtype=torch.int32), torch.ones(1, 3, 1, 1)
        >>> beta, g = torch.full((1, 3, 1), 0.5), torch.zeros(1, 3, 1)
        >>> y, _ = memory_scan(torch.zeros(1, 4, 1), slot, one, 2 * one, beta, g, slot, one)
        >>> y.flatten().tolist()
        [1.0, 1.5, 1.75]
    """
    arguments = (bank, k_idx, k, v, beta, g, q_idx, q, cu_seqlens, return_bank)
    return torch.ops.sdm.memory_scan.default(*arguments)


def _save_for_scan(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.return_bank = arguments
    _, final, *residuals = output
    ctx.save_for_backward(*tensors, *residuals)
    ctx.mark_non_differentiable(*residuals, *[] if ctx.return_bank else [final])
    ctx.set_materialize_grads(False)


def _scan_gradients(ctx: Any, dy: Tensor | None, d_final: Tensor | None, *_: Any) -> Any:
    saved = ctx.saved_tensors
    dy = torch.zeros_like(Tokens(*saved[1:8]).v) if dy is None else dy
    arguments: Any = (*saved, dy, d_final if ctx.return_bank else None)
    d_bank, dk, dv, d_beta, dg, dq = _memory_scan_backward(*arguments)
    return d_bank, None, dk, dv, d_beta, dg, None, dq


@op(gradients=Formula(_save_for_scan, _scan_gradients), stands_for="memory_scan")
def _memory_scan_forward(
    call: Call,
    bank: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None,
    return_bank: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`memory_scan`, and the `Residuals` that its backward needs."""
    x = Tokens(k_idx, k, v, beta, g, q_idx, q)
    inputs.check_scan(call.check, bank, x, cu_seqlens, return_bank)
    call.check_values(inputs.check_values, bank, x, Requests(cu_seqlens))
    B, T, H, D = v.shape
    y = call.empty(v.shape, v.dtype)
    final = call.empty((B, *bank.shape[-3:]) if return_bank else (0,), bank.dtype)
    kept_shape = (B, H, T if call.check.uses_kernels else 0)
    kept = Residuals(
        call.empty((*kept_shape, D), operand_dtype(v.dtype)), call.empty(kept_shape, torch.float32)
    )
    call.run(
        reference.scan, plan_scan, y, final if return_bank else None, kept, bank, x, cu_seqlens
    )
    return y, final, kept.u, kept.scales


@op(title="memory_scan's backward")
def _memory_scan_backward(
    call: Call,
    bank: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None,
    u: Tensor,
    u_units: Tensor,
    dy: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    """The gradients of bank, k, v, beta, g and q. `u` and `u_units` are the `Residuals`."""
    x, kept = Tokens(k_idx, k, v, beta, g, q_idx, q), Residuals(u, u_units)
    out: Gradients[Tensor] = Gradients._make(
        call.empty(like.shape, like.dtype) for like in (bank, *x.floats())
    )
    given = Cotangents(dy, d_final)
    call.run(reference.scan_backward, plan_scan_backward, out, bank, x, cu_seqlens, kept, given)
    return list(out)


def _scan_without_residuals(*arguments: Any) -> tuple[Tensor, Tensor]:
    # The dispatcher leaves off trailing arguments that have their default.
    return _memory_scan_forward(*arguments, *(None, False)[len(arguments) - 8 :])[:2]


define(memory_scan)
LIBRARY.impl("memory_scan", _scan_without_residuals, "CompositeImplicitAutograd")


@op(mutates=["pool"])
def memory_step(
    call: Call,
    pool: Tensor,
    rows: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None = None,
    commit: Tensor | None = None,
    pad_row: int = -1,
    max_seqlen: int | None = None,
) -> Tensor:
    """Runs the memory for serving, prefill and decode alike, in place. It has no gradient.

    The tensors from `k_idx` to `q` are as in `memory_scan`: `B` requests of `T` tokens.

    Args:
        pool: `[P, H, S, D]`: a bank for each request, with a last stride of 1. It has `v`'s dtype
            or a wider one, or float16 under bfloat16, which keeps slower decay.
        rows: `[N]`: request `i` continues from `pool[rows[i]]`. A negative row is padding.
            Requests may share a row only if none of them commits a token.
        cu_seqlens: `[N + 1]`: makes one row of tokens, `B = 1`, into ragged requests.
        commit: `[N]`: only a request's first `commit[i]` tokens reach the pool, though `y` covers
            them all. This verifies drafts in speculative decoding.
        pad_row: One more row number that means padding.
        max_seqlen: With `cu_seqlens`, the most tokens of any request. Up to 16, the call takes the
            decode path however many requests it has, and `commit` changes no bit of `y`.

    Returns:
        `y`, like `v`, with zeros for padding.

    Raises:
        ValueError: For a wrong shape, stride or device, and on the CPU for a bad index value. On a
            GPU a bad index value writes nothing, and makes its rows NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> slot, one = torch.zeros(1, 1, 1, 1, dtype=torch.int32), torch.ones(1, 1, 1, 1)
        >>> token = slot, one, 2 * one, torch.full((1, 1, 1), 0.5), torch.zeros(1, 1, 1), slot, one
        >>> pool, rows = torch.zeros(2, 1, 4, 1), torch.tensor([1])
        >>> [memory_step(pool, rows, *token).item() for _ in range(3)]
        [1.0, 1.5, 1.75]
    """
    x = Tokens(k_idx, k, v, beta, g, q_idx, q)
    requests = Requests(cu_seqlens, commit, pad_row, rows, max_seqlen)
    inputs.check_tokens(call.check, x)
    inputs.check_pool(call.check, pool, v.dtype)
    check_requests(call.check, requests)
    call.check_values(inputs.check_values, pool, x, requests)
    y = call.empty(v.shape, v.dtype)
    call.fill(reference.step, plan_step, y, pool, x, requests)
    return y


@op(mutates=["pool"])
def memory_write(
    call: Call,
    pool: Tensor,
    rows: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    cu_seqlens: Tensor | None = None,
    commit: Tensor | None = None,
    pad_row: int = -1,
    max_seqlen: int | None = None,
) -> None:
    """`memory_step` with no reads and no result: it replays requests' journals into their banks.

    Writing a request's first `n` tokens onto its initial bank gives its bank after `n` tokens.

    Args:
        pool: `[P, H, S, D]`. It and all the other arguments are as in `memory_step`.
        rows: `[N]`: request `i` writes to `pool[rows[i]]`. A negative row is padding.
        k_idx: `[B, T, H, W]`.
        k: `[B, T, H, W]`.
        v: `[B, T, H, D]`.
        beta: `[B, T, H]`.
        g: `[B, T, H]` or `[B, T, H, W]`.
        cu_seqlens: `[N + 1]`: makes one row of tokens, `B = 1`, into ragged requests.
        commit: `[N]`: only a request's first `commit[i]` tokens are written.
        pad_row: One more row number that means padding.
        max_seqlen: With `cu_seqlens`, the most tokens of any request.

    Raises:
        ValueError: For a wrong shape, stride or device, and on the CPU for a bad index value. On a
            GPU the token or request that has one is skipped.
        TypeError: For a wrong dtype.

    Example:
        >>> slot, one = torch.zeros(1, 3, 1, 1, dtype=torch.int32), torch.ones(1, 3, 1, 1)
        >>> pool, beta = torch.zeros(1, 1, 2, 1), torch.full((1, 3, 1), 0.5)
        >>> memory_write(pool, torch.tensor([0]), slot, one, 2 * one, beta, 0 * beta)
        >>> pool.flatten().tolist()
        [1.75, 0.0]
    """
    writes = Writes(k_idx, k, v, beta, g)
    requests = Requests(cu_seqlens, commit, pad_row, rows, max_seqlen)
    inputs.check_writes(call.check, writes)
    inputs.check_pool(call.check, pool, v.dtype)
    check_requests(call.check, requests)
    x = writes.as_tokens()
    call.check_values(inputs.check_values, pool, x, requests)
    call.run(reference.step, plan_step, None, pool, x, requests)


@op(title="SparseDeltaMemory.step")
def _memory_project(
    call: Call,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
    constant_weights: bool = False,
) -> Tensor:
    """Several linear layers on `x [tokens, dim]`, side by side from `inputs.first_columns` on.

    The optional arguments are those of `fused_linear`. A `residual` is for a single layer.
    """
    layers = Layers(weights, biases, norm_weight, eps, residual, constant_weights)
    width = inputs.first_columns([weight.shape[0] for weight in weights])[-1]
    out = call.empty((x.shape[0], width), x.dtype)
    call.fill(reference.project, plan_project, out, x, layers)
    return out
