"""Registers functions as `torch.ops.sdm.*`."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("sdm", "FRAGMENT")


def op(
    fake: Callable[..., Any],
    mutates: Sequence[str] = (),
    save: Callable[..., None] | None = None,
    gradients: Callable[..., Any] | None = None,
) -> Callable[[_Function], _Function]:
    """Makes a function the body of the op of its name, and replaces it by a call of that op.

    `fake` gets all the arguments by position, checks them and makes the outputs. `save` and
    `gradients` are the two halves of the autograd formula.
    """

    def register(body: _Function) -> _Function:
        name = body.__name__
        defaults = [p.default for p in inspect.signature(body).parameters.values()]
        definition = torch.library.custom_op(f"sdm::{name}", body, mutates_args=mutates)
        # The dispatcher leaves off trailing arguments that have their default.
        definition.register_fake(lambda *given: fake(*given, *defaults[len(given) :]))
        if gradients:
            definition.register_autograd(gradients, setup_context=save)

        # custom_op hides the body from Dynamo by importing Dynamo, which would add seconds to the
        # first call of a program that compiles nothing.
        hidden = torch._disable_dynamo(body)

        def run(*arguments: Any) -> Any:
            with torch._C._DisableAutocast():  # which would reach the references' products
                return (hidden if "torch._dynamo" in sys.modules else body)(*arguments)

        for device in ("CPU", "CUDA"):
            _LIBRARY.impl(name, run, device)
        overload = getattr(torch.ops.sdm, name).default

        @functools.wraps(body)
        def call(*arguments: Any, **options: Any) -> Any:
            return overload(*arguments, **options)

        return cast(_Function, call)

    return register
