"""Block-sparse attention as an op. functions.py has the function that users call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.attention import Saved
from ..runtime.autograd import Formula
from ..runtime.call import Call
from ..runtime.op import op
from . import attention_reference as reference
from .attention import plan_attention, plan_attention_backward
from .inputs import check_attention, check_index


def _save(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.sizes, ctx.scale, ctx.causal = arguments
    ctx.save_for_backward(*tensors, *output)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Sequence[Tensor]:
    q, k, v, index, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    options = ctx.sizes, ctx.scale, ctx.causal
    return _blocksparse_attention_backward(q, k, v, index, *options, out, d_out, lse, d_lse)


@op(gradients=Formula(_save, _gradients))
def blocksparse_attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    sizes: Sequence[int],
    scale: float | None = None,
    causal: bool = False,
) -> tuple[Tensor, Tensor]:
    x = check_attention(call.check, q, k, v, index, sizes, scale, causal)
    call.check_values(check_index, x.layout)
    out = call.empty(q.shape, q.dtype)
    lse = call.empty(q.shape[:3], torch.promote_types(q.dtype, torch.float32))
    call.fill(reference.attention, plan_attention, out, lse, x)
    return out, lse


@op(title="blocksparse_attention's backward")
def _blocksparse_attention_backward(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    sizes: Sequence[int],
    scale: float | None,
    causal: bool,
    out: Tensor,
    d_out: Tensor,
    lse: Tensor,
    d_lse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    x = check_attention(call.check, q, k, v, index, sizes, scale, causal)
    dq, dk, dv = (call.empty(like.shape, like.dtype) for like in (q, k, v))
    saved = Saved(out, d_out, lse, d_lse)
    call.run(reference.attention_backward, plan_attention_backward, (dq, dk, dv), x, saved)
    return dq, dk, dv
