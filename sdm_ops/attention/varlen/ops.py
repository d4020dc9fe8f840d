"""`varlen_attention` and its backward. docs/varlen.md is their reference."""

from typing import Any

import torch
from torch import Tensor

from ...common.attention import Saved
from ...common.requests import Requests, check_request_values
from ...runtime.autograd import Formula
from ...runtime.call import Call
from ...runtime.op import op
from . import reference
from .backward import plan_backward
from .forward import plan_forward
from .inputs import Gradients, SelfAttention, check_self_attention


def _save(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x = SelfAttention(*arguments)
    ctx.options = x.scale, x.causal, x.window_left, x.softcap
    ctx.save_for_backward(x.q, x.k, x.v, x.cu_seqlens, x.sinks, *output)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> list[Tensor | None]:
    q, k, v, cu_seqlens, sinks, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    arguments: Any = (q, k, v, cu_seqlens, *ctx.options, sinks, out, d_out, lse, d_lse)
    dq, dk, dv, *d_sinks = _varlen_attention_backward(*arguments)
    return [dq, dk, dv, None, *[None] * len(ctx.options), *d_sinks] if d_sinks else [dq, dk, dv]


@op(gradients=Formula(_save, _gradients))
def varlen_attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Softmax self-attention for training, over whole rows or packed documents.

    Both results are differentiable in `q`, `k`, `v` and `sinks`, and the gradients' bits repeat.

    Args:
        q: `[B, T, Hq, D]`, bfloat16, float16 or float32. `D` is a multiple of 8, up to 512.
        k: `[B, T, Hkv, D]`, in `q`'s dtype. `Hq` is a multiple of `Hkv`.
        v: `[B, T, Hkv, Dv]`, with the same limits on `Dv`.
        cu_seqlens: `[N + 1]`: packs documents into one row. Tokens past the last offset are
            padding.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        causal: Whether a query sees only the keys up to its own, and not its whole document.
        window_left: If at least 0, a query sees only this many keys before its own.
        softcap: If positive, a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: `[Hq]`: one more logit, with no value, in each denominator.

    Returns:
        `out [B, T, Hq, Dv]`, and the float32 log-sum-exp `lse [B, T, Hq]`. Padding gives zeros and
        `-inf`.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for a bad offset. On a GPU a bad
            offset makes the results NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> v = torch.arange(4.0).view(1, 4, 1, 1).repeat(1, 1, 1, 8)
        >>> out, _ = varlen_attention(0 * v, 0 * v, v, cu_seqlens=torch.tensor([0, 2, 4]))
        >>> out[0, :, 0, 0].tolist()
        [0.0, 0.5, 2.0, 2.5]
    """
    x = SelfAttention(q, k, v, cu_seqlens, scale, causal, window_left, softcap, sinks)
    check_self_attention(call.check, x)
    call.check_values(check_request_values, None, q, Requests(cu_seqlens))
    out = call.empty((*q.shape[:3], v.shape[3]), q.dtype)
    lse = call.empty(q.shape[:3], torch.promote_types(q.dtype, torch.float32))
    call.fill(reference.forward, plan_forward, out, lse, x)
    return out, lse


@op(title="varlen_attention's backward")
def _varlen_attention_backward(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    scale: float | None,
    causal: bool,
    window_left: int,
    softcap: float,
    sinks: Tensor | None,
    result: Tensor,
    d_result: Tensor,
    log_sums: Tensor,
    d_log_sums: Tensor | None,
) -> list[Tensor]:
    """The gradients of q, k and v, and of the sinks if there are any."""
    x = SelfAttention(q, k, v, cu_seqlens, scale, causal, window_left, softcap, sinks)
    gradients = [
        call.empty(like.shape, like.dtype) for like in (q, k, v, sinks) if like is not None
    ]
    saved = Saved(result, d_result, log_sums, d_log_sums)
    call.run(reference.backward, plan_backward, Gradients(*gradients), x, saved)
    return gradients
