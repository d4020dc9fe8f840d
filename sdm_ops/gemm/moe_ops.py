"""The ops for a mixture of experts (MoE): serving a whole layer, and training a grouped linear."""

from typing import Any

from torch import Tensor

from ..runtime.autograd import Formula
from ..runtime.call import Call
from ..runtime.op import op
from . import inputs, reference
from .inputs import Activation, Linear, Quantized, Source
from .linear import plan_linear
from .linear_ops import kept_by, run_backward, run_forward
from .moe import plan_moe
from .moe_inputs import Moe, check_expert_ids, check_moe


@op()
def fp8_moe(
    call: Call,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13: Tensor,
    w13_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    max_sms: int = 0,
) -> Tensor:
    """A whole layer of SwiGLU experts, for serving, with vLLM's conventions. It has no gradient.

    `y[t] = sum over j of topk_weights[t, j] * w2[e] @ (silu(gate) * up)`, where
    `e = topk_ids[t, j]` and `gate, up = (w13[e] @ x[t]).chunk(2)`. The input of each product is
    quantised with a scale for each 128 values. The routing stays on the device.

    Args:
        x: `[T, K]`, bfloat16, float16 or float32. `K` is a multiple of 16.
        topk_ids: `[T, k]`, int32 or int64, with `k` up to 64. A negative id is an expert on another
            rank, and adds nothing. A token may name an expert twice.
        topk_weights: `[T, k]`, of any float dtype.
        w13: `[E, 2 * I, K]`, e4m3, with the gate's rows first. `E` is at most 512. `I` is a
            multiple of 16, and of 128 for the most speed.
        w13_scale: `[E, ceil(2 * I / 128), ceil(K / 128)]`, float32.
        w2: `[E, K, I]`, e4m3.
        w2_scale: `[E, ceil(K / 128), ceil(I / 128)]`, float32.
        max_sms: If positive, the products keep to this many SMs.

    Returns:
        `[T, K]` in `x`'s dtype.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for an id past the last expert. On a
            GPU that makes its token's row NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> w13, w2 = (fp8_quantize(torch.ones(4, *size), 128) for size in ((32, 16), (16, 16)))
        >>> ids, weights = torch.tensor([[0, 3], [2, -1]]), torch.full((2, 2), 0.5)
        >>> fp8_moe(torch.ones(2, 16), ids, weights, *w13, *w2)[:, 0].round().tolist()
        [4096.0, 2048.0]
    """
    gate_up, down = Quantized(w13, w13_scale), Quantized(w2, w2_scale)
    moe = Moe(x, topk_ids, topk_weights, gate_up, down, max_sms)
    check_moe(call.check, moe)
    call.check_values(check_expert_ids, moe)
    y = call.empty(x.shape, x.dtype)
    call.fill(reference.moe, plan_moe, y, moe)
    return y


def _save(ctx: Any, arguments: tuple[Any, ...], output: Any) -> None:
    _, weight, offsets, ctx.max_sms = arguments[:4]
    ctx.save_for_backward(*kept_by(output), weight, offsets)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    x, x_scale, weight, offsets = ctx.saved_tensors
    needs_dx = ctx.needs_input_grad[0]
    if dy is None:
        return ()
    if x is None:
        return (fp8_grouped_linear(dy, weight.mT, offsets, ctx.max_sms) if needs_dx else None,)
    dx, d_weight = _fp8_grouped_linear_backward(
        dy, x, weight, needs_dx, x_scale, offsets, ctx.max_sms
    )
    return dx if needs_dx else None, d_weight


def _to_train_weight(*arguments: Any) -> Tensor | None:
    return _fp8_grouped_linear_forward(*arguments)[0] if arguments[1].requires_grad else None


@op(gradients=Formula(_save, _gradients, _to_train_weight))
def fp8_grouped_linear(
    call: Call, x: Tensor, weight: Tensor, offsets: Tensor, max_sms: int = 0
) -> Tensor:
    """Each row of `x` by its group's `weight[g].T`, for training. All three products are in FP8.

    Args:
        x: `[M, K]`, bfloat16, float16 or float32, with each group's rows together.
        weight: `[G, N, K]`, of any of those dtypes. `N` and `K` are multiples of 16.
        offsets: `[G]`: each group's end row, on the device, with no alignment. Later rows are
            padding: they may hold anything, and their results and gradients are zeros.
        max_sms: If positive, the products keep to this many SMs.

    Returns:
        `[M, N]` in `x`'s dtype, differentiable in `x` and `weight`. An empty group's gradient is 0.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for bad offsets. On a GPU those make
            the result and both gradients NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> weight = torch.ones(3, 16, 32, requires_grad=True)
        >>> fp8_grouped_linear(torch.ones(6, 32), weight, torch.tensor([1, 1, 5])).sum().backward()
        >>> weight.grad[:, 0, 0].round().tolist()
        [1.0, 0.0, 4.0]
    """
    layer = Linear(weight, offsets=offsets, max_sms=max_sms)
    inputs.check_grouped_linear(call.check, x, layer)
    call.check_values(inputs.check_group_ends, offsets, x)
    y = call.empty((x.shape[0], weight.shape[1]), x.dtype)
    call.fill(reference.linear, plan_linear, y, Source(x), layer)
    return y


@op(gradients=Formula(_save, _gradients), stands_for="fp8_grouped_linear")
def _fp8_grouped_linear_forward(
    call: Call,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    max_sms: int,
    activation: int = 0,
    second: Tensor | None = None,
    third: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_fp8_linear_forward`."""
    layer = Linear(weight, offsets=offsets, max_sms=max_sms)
    inputs.check_grouped_linear(call.check, x, layer)
    call.check_values(inputs.check_group_ends, offsets, x)
    return run_forward(call, Source(x, Activation(activation), second, third), layer)


@op(title="fp8_grouped_linear's backward")
def _fp8_grouped_linear_backward(
    call: Call,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    with_dx: bool,
    x_scale: Tensor,
    offsets: Tensor,
    max_sms: int,
    activation: int = 0,
    second: Tensor | None = None,
    third: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `_fp8_linear_backward`."""
    layer = Linear(weight, offsets=offsets, max_sms=max_sms)
    source = Source(dy, Activation(activation), second, third)
    return run_backward(call, source, x, x_scale, layer, with_dx)
