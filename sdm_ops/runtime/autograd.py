"""Connects ops to autograd, so that each gives the right derivative or an error that names it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import torch_internals as internals


class Formula(NamedTuple):
    """An op's gradients, in the two halves of a `torch.autograd.Function`."""

    setup_context: Callable[[Any, tuple[Any, ...], Any], None]  # (ctx, inputs, output)
    backward: Callable[..., Sequence[Tensor | None]]  # may leave off trailing Nones
    # Takes the op's arguments. It may make the call by a helper op, which returns more to save.
    through_helper: Callable[..., Tensor | None] | None = None


class Differentiated(Protocol):
    """What autograd needs to know of an op."""

    title: str
    names: list[str]  # of its arguments
    mutated: list[int]
    returns_list: bool
    gradients: Formula | None

    def below_autograd(self, keyset: Any, arguments: tuple[Any, ...]) -> Any: ...


def refuse_gradient(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} has no autograd formula, and a backward has reached it. "
        "Call it under torch.no_grad(), or detach its inputs."
    )


def no_gradient(incoming: Tensor, name: str, like: Tensor) -> Tensor:
    """For a formula to return where it has none. This raises once the backward runs."""
    return torch.ops.sdm._no_gradient(incoming, name, like.shape, like.dtype)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Tensor], *sources: Tensor) -> Tensor:
        ctx.title = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        refuse_gradient(ctx.title)


def without_gradient(name: str, compute: Callable[[], Tensor], sources: Sequence[Tensor]) -> Tensor:
    """`compute()`, which depends on `sources`. A backward through it raises, and drops nothing."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in sources)):
        return compute()
    return _WithoutGradient.apply(name, compute, *sources)


def _remember_inputs(ctx: Any, inputs: Sequence[Any]) -> None:
    ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]
    ctx.set_materialize_grads(False)


def _missing_gradients(ctx: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """`torch.compile` traces a backward that may never run, so these raise only once it does."""
    incoming = next((gradient for gradient in gradients if gradient is not None), None)
    return [
        torch.ops.sdm._no_gradient(incoming, ctx.op.title, *like)
        if needed and incoming is not None
        else None
        for like, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    ]


def _padded(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


class SdmOp(internals.AutogradNode):
    """Takes the op's arguments, then the tensors in any lists among them, and then the call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.op, keyset, arguments = inputs[-1]
        if internals.only_backend_is_left(keyset):
            result = ctx.op.below_autograd(keyset, arguments)
        else:
            with internals.differentiation_enabled():
                result = ctx.op.below_autograd(keyset, arguments)
        if ctx.op.gradients:
            ctx.op.gradients.setup_context(ctx, arguments, result)
        else:
            _remember_inputs(ctx, inputs)
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.op.gradients:
            return _padded(ctx, ctx.op.gradients.backward(ctx, *gradients))
        return _padded(ctx, _missing_gradients(ctx, gradients))


class SdmWrite(internals.AutogradNode):
    """Records that a tensor was written from the other inputs, by an op that has no gradient."""

    @staticmethod
    def forward(ctx: Any, written: Tensor, *inputs: Any) -> Tensor:
        ctx.op = inputs[-1]
        ctx.mark_dirty(written)
        _remember_inputs(ctx, (written, *inputs))
        return written

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return _padded(ctx, _missing_gradients(ctx, [gradient]))


def _ready_to_write(op: Differentiated, name: str, tensor: Tensor) -> None:
    base = internals.base_of(tensor)
    if base.requires_grad and base.is_leaf:
        raise RuntimeError(
            f"{op.title}: {name} requires grad, so write to it under torch.no_grad()"
        )
    internals.allow_in_place_history(tensor)


def differentiate(op: Differentiated, keyset: Any, arguments: tuple[Any, ...]) -> Any:
    """Runs a call that autograd, in either mode, may be following."""
    listed = [x for items in arguments if type(items) is list for x in items if torch.is_tensor(x)]
    if internals.in_forward_mode():
        tensors = (x for x in (*arguments, *listed) if isinstance(x, Tensor))
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise NotImplementedError(f"{op.title} has no forward-mode derivative")
        if not (torch.is_grad_enabled() and internals.any_requires_grad(*arguments)):
            return op.below_autograd(keyset, arguments)

    through_helper = op.gradients and op.gradients.through_helper
    if through_helper and (result := through_helper(*arguments)) is not None:
        return result

    written = [i for i in op.mutated if not arguments[i].is_inference()]
    for i in written:
        _ready_to_write(op, op.names[i], arguments[i])
    with internals.allow_autograd_nodes():
        result = SdmOp.apply(*arguments, *listed, (op, keyset, arguments))
        for i in written:
            sources = [x for j, x in enumerate(arguments) if j not in op.mutated]
            SdmWrite.apply(arguments[i], *sources, op)
    return list(result) if op.returns_list else result
