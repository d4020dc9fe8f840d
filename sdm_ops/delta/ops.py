"""The gated delta rule's ops. docs/delta.md is their reference."""

from typing import Any

import torch
from torch import Tensor

from ..common.requests import MAX_STEP_TOKENS, Requests, check_request_values
from ..runtime.autograd import Formula
from ..runtime.call import Call
from ..runtime.op import LIBRARY, define, op
from . import inputs, reference
from .inputs import Ends, Prepared, Scaling, Tokens
from .planners.rule import plan_drafts, plan_scan, plan_scan_backward, plan_step


def gated_delta_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs the gated delta rule over whole sequences, for training.

    It changes nothing, and is differentiable in all its floats. For each token and value head::

        M *= exp(g)
        M += outer(k, beta * (v - k @ M))
        y = scale * q @ M

    Args:
        q: `[B, T, Hk, K]`, bfloat16, float16 or float32. `K` is a multiple of 16, up to 256.
        k: Like `q`.
        v: `[B, T, Hv, V]`, in `q`'s dtype. `V` is a multiple of 16, up to 256. `Hv` is a multiple
            of `Hk`, and value head `h` uses key head `h // (Hv // Hk)`.
        g: `[B, T, Hv]`: the log-decay, at most 0.
        beta: `[B, T, Hv]`, from 0 to 2.
        state: `[N, Hv, K, V]`: the initial `M` of each row or packed document. None is zeros.
        cu_seqlens: `[N + 1]`: packs documents into one row. Tokens past the last offset are
            padding.
        return_state: Whether to return the final states.
        scale: By default `K ** -0.5`.
        normalize_qk: Whether `q` and `k` are first multiplied by `rsqrt(sum of squares + 1e-6)`.

    Returns:
        `y`, like `v`, and `final_state [N, Hv, K, V]` in float32, which is empty without
        `return_state`.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for a bad offset. On a GPU a bad
            offset makes the results NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> key = torch.eye(16)[0].expand(1, 3, 1, 16)
        >>> g, beta = torch.zeros(1, 3, 1), torch.full((1, 3, 1), 0.5)
        >>> y, _ = gated_delta_scan(key, key, 2 * key, g, beta, scale=1.0)
        >>> y[0, :, 0, 0].tolist()
        [1.0, 1.5, 1.75]
    """
    arguments = q, k, v, g, beta, state, cu_seqlens, return_state, scale, normalize_qk
    return torch.ops.sdm.gated_delta_scan.default(*arguments)


def _save_for_scan(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.return_state, ctx.scale, ctx.normalize_qk = arguments
    _, final, *prepared = output
    ctx.save_for_backward(*tensors, *prepared)
    ctx.mark_non_differentiable(*prepared, *[] if ctx.return_state else [final])
    ctx.set_materialize_grads(False)


def _scan_gradients(ctx: Any, dy: Tensor | None, d_final: Tensor | None, *_: Any) -> list[Tensor]:
    saved = ctx.saved_tensors
    dy = torch.zeros_like(Tokens(*saved[:5]).v) if dy is None else dy
    d_final = d_final if ctx.return_state else None
    arguments: Any = (*saved, dy, d_final, ctx.scale, ctx.normalize_qk)
    return _gated_delta_scan_backward(*arguments)


@op(gradients=Formula(_save_for_scan, _scan_gradients), stands_for="gated_delta_scan")
def _gated_delta_scan_forward(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`gated_delta_scan`, and the `Prepared` that its backward needs."""
    x = Tokens(q, k, v, g, beta)
    inputs.check_scan(call.check, x, state, cu_seqlens)
    call.check_values(check_request_values, state, v, Requests(cu_seqlens))
    shape = [call.check.sizes[dim] for dim in ("N", "Hv", "K", "V")] if return_state else [0]
    y = call.empty(v.shape, v.dtype)
    final = call.empty(shape, torch.promote_types(v.dtype, torch.float32))
    kept = Prepared.empty(call.empty, v, v.shape[1] if call.check.uses_kernels else 0)
    ends, scaling = Ends(state, final if return_state else None), Scaling.of(q, scale, normalize_qk)
    call.run(reference.scan, plan_scan, y, ends, kept, x, cu_seqlens, scaling)
    return y, final, kept.triangles, kept.weights


define(gated_delta_scan)
LIBRARY.impl(
    "gated_delta_scan",
    lambda *arguments: _gated_delta_scan_forward(*arguments)[:2],
    "CompositeImplicitAutograd",
)


@op(title="gated_delta_scan's backward")
def _gated_delta_scan_backward(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    triangles: Tensor,
    weights: Tensor,
    dy: Tensor,
    d_final: Tensor | None,
    scale: float | None,
    normalize_qk: bool,
) -> list[Tensor]:
    """The gradients of q, k, v, g and beta, and of the state if there is one."""
    x, scaling = Tokens(q, k, v, g, beta), Scaling.of(q, scale, normalize_qk)
    out: Tokens[Tensor] = Tokens._make(call.empty(like.shape, like.dtype) for like in x)
    d_state = None if state is None else call.empty(state.shape, state.dtype)
    kept = Prepared(triangles, weights)
    arguments = out, Ends(d_state, d_final), dy, state, kept, x, cu_seqlens, scaling
    call.run(reference.scan_backward, plan_scan_backward, *arguments)
    return [*out] if d_state is None else [*out, d_state]


@op(mutates=["pool"])
def gated_delta_step(
    call: Call,
    pool: Tensor,
    rows: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor | None = None,
    commit: Tensor | None = None,
    pad_row: int = -1,
    max_seqlen: int | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """Runs the gated delta rule for serving, prefill and decode alike, in place.

    It has no gradient. The tensors from `q` to `beta`, `scale` and `normalize_qk` are as in
    `gated_delta_scan`: `B` requests of `T` tokens.

    Args:
        pool: `[P, Hv, K, V]`: a state for each request, with a stride of 1 in either of its last
            two dimensions. Use float32, since a 16-bit pool is rounded after every call.
        rows: `[N]`: request `i` continues from `pool[rows[i]]`. A negative row is padding.
            Requests may share a row only if none of them commits a token.
        cu_seqlens: `[N + 1]`: makes one row of tokens, `B = 1`, into ragged requests.
        commit: `[N]`: only a request's first `commit[i]` tokens reach the pool, though `y` covers
            them all. This verifies drafts in speculative decoding.
        pad_row: One more row number that means padding.
        max_seqlen: With `cu_seqlens`, the most tokens of any request. Up to 16, the call is one
            kernel launch however many requests it has.
        batch_invariant: Makes a request's results bitwise independent of the rest of the batch.
            With a float32 pool they are also independent of how its tokens are divided among
            calls. Long prompts are then much slower.

    Returns:
        `y`, like `v`, with zeros for padding.

    Raises:
        ValueError: For a wrong shape, stride or device, and on the CPU for a bad index value. On a
            GPU a bad index value writes nothing, and makes its rows NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> key = torch.eye(16)[0].expand(1, 1, 1, 16)
        >>> token = key, key, 2 * key, torch.zeros(1, 1, 1), torch.full((1, 1, 1), 0.5)
        >>> pool, rows = torch.zeros(2, 1, 16, 16), torch.tensor([1])
        >>> [gated_delta_step(pool, rows, *token, scale=1.0).max().item() for _ in range(3)]
        [1.0, 1.5, 1.75]
    """
    x, requests = Tokens(q, k, v, g, beta), Requests(cu_seqlens, commit, pad_row, rows, max_seqlen)
    inputs.check_step(call.check, pool, x, requests)
    call.check_values(check_request_values, pool, v, requests)
    y, scaling = call.empty(v.shape, v.dtype), Scaling.of(q, scale, normalize_qk)
    call.fill(reference.step, plan_step, y, pool, x, requests, scaling, batch_invariant)
    return y


@op(mutates=["pool"], title="gated_delta_step")
def _gated_delta_drafts(
    call: Call,
    pool: Tensor,
    rows: Tensor,
    targets: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    pad_row: int,
    normalize_qk: bool,
) -> Tensor:
    """`gated_delta_step` as vLLM verifies drafts: it keeps the state after each token.

    That after request i's token t goes to row `targets[i, t]`, unless that is padding. A request
    may name the row that it starts from, but no row of another.
    """
    x, requests = Tokens(q, k, v, g, beta), Requests(cu_seqlens, None, pad_row, rows)
    inputs.check_step(call.check, pool, x, requests)
    call.check.tensor("targets", targets, ("N", "tokens"), [rows.dtype])
    call.check.within("the columns of targets", targets.shape[1], 1, MAX_STEP_TOKENS)
    call.check_values(check_request_values, pool, v, requests)
    y, scaling = call.empty(v.shape, v.dtype), Scaling.of(q, None, normalize_qk)
    call.fill(reference.drafts, plan_drafts, y, pool, targets, x, requests, scaling)
    return y
