"""The ops of the short convolution before a gated delta rule. docs/delta.md is their reference."""

from typing import Any

from torch import Tensor

from ..common.requests import Requests, check_request_values
from ..runtime.autograd import Formula
from ..runtime.call import Call
from ..runtime.op import op
from . import conv_reference, inputs
from .inputs import Filter
from .planners.conv import plan_conv, plan_conv_backward, plan_conv_step


def _save_for_conv(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.silu = arguments
    ctx.save_for_backward(*tensors)


def _conv_gradients(ctx: Any, dy: Tensor) -> list[Tensor]:
    x, weight, bias, cu_seqlens = ctx.saved_tensors
    return _causal_conv1d_backward(dy, x, weight, bias, cu_seqlens, ctx.silu)


@op(gradients=Formula(_save_for_conv, _conv_gradients))
def causal_conv1d(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    """Convolves each channel with its own last few tokens, for training.

    It is differentiable in `x`, `weight` and `bias`. Each row or document starts after zeros.

    Args:
        x: `[B, T, C]`, bfloat16, float16 or float32.
        weight: `[C, width]`, with a width from 2 to 4. Its last column is for the current token.
        bias: `[C]`.
        cu_seqlens: `[N + 1]`: packs documents into one row. Tokens past the last offset are
            padding.
        silu: Whether to apply SiLU to the result.

    Returns:
        `y`, like `x`.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for a bad offset. On a GPU a bad
            offset makes the results NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> x, weight = torch.tensor([1.0, 2.0, 3.0]).view(1, 3, 1), torch.tensor([[10.0, 1.0]])
        >>> causal_conv1d(x, weight).flatten().tolist()
        [1.0, 12.0, 23.0]
    """
    parameters, requests = Filter(weight, bias), Requests(cu_seqlens)
    inputs.check_conv(call.check, x, parameters, requests)
    call.check_values(check_request_values, None, x, requests)
    y = call.empty(x.shape, x.dtype)
    call.fill(conv_reference.forward, plan_conv, y, x, parameters, cu_seqlens, silu)
    return y


@op(title="causal_conv1d's backward")
def _causal_conv1d_backward(
    call: Call,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
) -> list[Tensor]:
    """The gradients of x and weight, and of the bias if there is one."""
    dx, d_weight = call.empty(x.shape, x.dtype), call.empty(weight.shape, weight.dtype)
    d_bias = None if bias is None else call.empty(bias.shape, bias.dtype)
    arguments = dx, Filter(d_weight, d_bias), dy, x, Filter(weight, bias), cu_seqlens, silu
    call.run(conv_reference.backward, plan_conv_backward, *arguments)
    return [dx, d_weight] if d_bias is None else [dx, d_weight, d_bias]


@op(mutates=["pool"])
def causal_conv1d_step(
    call: Call,
    pool: Tensor,
    rows: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    commit: Tensor | None = None,
    pad_row: int = -1,
    silu: bool = False,
) -> Tensor:
    """`causal_conv1d` for serving, prefill and decode alike, in place. It has no gradient.

    A request's results are bitwise independent of the rest of the batch.

    Args:
        pool: `[P, width - 1, C]`, with any strides: each request's last inputs, the oldest first.
        rows: `[N]`: request `i` continues from `pool[rows[i]]`. A negative row is padding.
            Requests may share a row only if none of them commits a token.
        x: `[B, T, C]`. It, `weight`, `bias` and `silu` are as in `causal_conv1d`.
        cu_seqlens: `[N + 1]`: makes one row of tokens, `B = 1`, into ragged requests.
        commit: `[N]`: only a request's first `commit[i]` tokens reach the pool, though `y` covers
            them all.
        pad_row: One more row number that means padding.

    Returns:
        `y`, like `x`, with zeros for padding.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for a bad index value. On a GPU a
            bad index value writes nothing, and makes its rows NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> pool, rows = torch.zeros(1, 1, 1), torch.tensor([0])
        >>> tokens, weight = torch.arange(1.0, 4).view(3, 1, 1, 1), torch.tensor([[10.0, 1.0]])
        >>> [causal_conv1d_step(pool, rows, x, weight).item() for x in tokens]
        [1.0, 12.0, 23.0]
    """
    parameters, requests = Filter(weight, bias), Requests(cu_seqlens, commit, pad_row, rows)
    inputs.check_conv(call.check, x, parameters, requests)
    inputs.check_conv_pool(call.check, pool)
    call.check_values(check_request_values, pool, x, requests)
    y = call.empty(x.shape, x.dtype)
    call.fill(conv_reference.step, plan_conv_step, y, pool, x, parameters, requests, silu)
    return y
