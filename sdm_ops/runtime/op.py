"""`@op`: registers a function as `torch.ops.sdm.*`, and takes calls to a plan or a reference."""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from . import autograd, overlap
from . import torch_internals as internals
from .backend import executor_for
from .builder import PlanBuilder
from .call import Call, PlanningCall, ReferenceCall, ValueCheckCall
from .checks import Checker
from .device import Card
from .inductor import prepare_for_compiling
from .launch import Executor
from .log import logger
from .plan import Plan
from .plan_cache import PlannedCall
from .spec import MAX_ALIGNMENT, TensorSpec
from .torch_internals import (
    any_requires_grad,
    in_forward_mode,
    increment_versions,
    only_backend_is_left,
    raw_environment,
)
from .traced_views import check_written_views

_P = ParamSpec("_P")
_Result = TypeVar("_Result")

LIBRARY = torch.library.Library("sdm", "FRAGMENT")
OPS: dict[str, "Op"] = {}


def _describe(arguments: Sequence[Any], tensors: list[Tensor], addresses: list[int]) -> list[Any]:
    """All of the arguments that a plan depends on. Also lists their tensors and addresses."""
    description: list[Any] = []
    for x in arguments:
        if x is None:
            description.append(x)
        elif isinstance(x, Tensor):
            tensors.append(x)
            addresses.append(address := x.data_ptr())
            description += (x.shape, x.stride(), x.dtype, x.get_device(), address % MAX_ALIGNMENT)
        elif type(x) is not list:
            description.append(x)
        elif x and isinstance(x[0], Tensor):
            description.append(tuple(_describe(x, tensors, addresses)))
        else:
            description.append(tuple(x))
    return description


def to_specs(arguments: Sequence[Any], specs: list[TensorSpec]) -> list[Any]:
    """The arguments with a spec for each tensor. Also lists those, in `_describe`'s order."""
    converted = []
    for x in arguments:
        if isinstance(x, Tensor):
            misalignment = x.data_ptr() % MAX_ALIGNMENT
            x = TensorSpec(tuple(x.shape), x.stride(), x.dtype, x.device, misalignment, len(specs))
            specs.append(x)
        elif type(x) is list and x and isinstance(x[0], Tensor):
            x = to_specs(x, specs)
        converted.append(x)
    return converted


class Op:
    """One registered op. Its first argument is a tensor, whose device is the call's.

    No optional or other argument comes before a mutated or aliased tensor, so such a tensor has one
    number among the arguments and among the buffers.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        mutates: Sequence[str],
        may_alias: tuple[str, str] | None,
        gradients: autograd.Formula | None,
        title: str | None,
        stands_for: str | None,
    ) -> None:
        self.body = body
        self.name = body.__name__
        self.title = title or stands_for or self.name
        self.stands_for = stands_for
        self.gradients = gradients
        signature = inspect.signature(body)
        parameters = list(signature.parameters.values())[1:]
        self.signature = signature.replace(parameters=parameters)
        self.returns_list = signature.return_annotation == list[Tensor]
        self.names = [parameter.name for parameter in parameters]
        self.defaults = tuple(parameter.default for parameter in parameters)
        self.mutated = [self.names.index(name) for name in mutates]
        self.may_alias = may_alias and [self.names.index(name) for name in may_alias]
        self.overload: Any = None

    def with_defaults(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves off trailing arguments that have their default."""
        return arguments + self.defaults[len(arguments) :]

    # The dispatcher's entry points, from the outermost. Each goes straight to the last where it
    # can, since every return to the dispatcher costs microseconds.

    def autograd_kernel(self, keyset: Any, *arguments: Any) -> Any:
        if (torch.is_grad_enabled() and any_requires_grad(*arguments)) or in_forward_mode():
            return autograd.differentiate(self, keyset, self.with_defaults(arguments))
        return self.below_autograd(keyset, arguments)

    def below_autograd(self, keyset: Any, arguments: tuple[Any, ...]) -> Any:
        if not only_backend_is_left(keyset):
            with internals.below_autograd():
                return self.overload.redispatch(keyset & internals.AFTER_AUTOGRAD, *arguments)
        if self.mutated:
            increment_versions([arguments[i] for i in self.mutated])
        return self.backend_kernel(*arguments)

    def version_bump_kernel(self, keyset: Any, *arguments: Any) -> Any:
        """A kernel writes through pointers, so autograd must be told of it."""
        increment_versions([arguments[i] for i in self.mutated])
        if only_backend_is_left(keyset):
            return self.backend_kernel(*arguments)
        with internals.below_version_bump():
            return self.overload.redispatch(keyset & internals.AFTER_VERSION_BUMP, *arguments)

    def backend_kernel(self, *arguments: Any) -> Any:
        executor = executor_for(arguments[0])
        if executor is None:
            return self._run_reference(arguments)

        tensors: list[Tensor] = []
        addresses: list[int] = []
        description = _describe(arguments, tensors, addresses)
        if self.may_alias:
            first, second = self.may_alias
            description.append(addresses[first] == addresses[second])
        description.append(self)
        key = tuple(description)
        plan, overlap_tests = executor.plans.get(key) or self._plan(
            executor, key, arguments, tensors
        )

        if overlap_tests and (shared := overlap.overlapping(overlap_tests, addresses)):
            with torch.no_grad():
                return self.backend_kernel(*overlap.with_copies(arguments, shared))
        if raw_environment.get(b"SDM_OPS_CHECK") == b"1":
            self._run_body(ValueCheckCall, arguments)
        return executor.run(plan, tensors, addresses)

    def fake_kernel(self, *arguments: Any) -> Any:
        prepare_for_compiling()
        result = self._run_body(Call, arguments)
        check_written_views(self.title, {self.names[i]: arguments[i] for i in self.mutated})
        return result

    def vmap_rule(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
        """A loop, as PyTorch's own fallback is. That cannot return a list."""
        results = []
        for i in range(info.batch_size):
            pairs = zip(arguments, dims, strict=True)
            results.append(self.overload(*(x if d is None else x.select(d, i) for x, d in pairs)))
        stacked = [torch.stack(same) for same in zip(*results, strict=True)]
        return stacked, [0] * len(stacked)

    def _run_body(self, kind: type[Call], arguments: Sequence[Any]) -> Any:
        call = kind(Checker(self.title, arguments[0].device), arguments[0])
        return self.body(call, *arguments)

    def _run_reference(self, arguments: Sequence[Any]) -> Any:
        with torch.no_grad(), internals.no_autocast():
            if self.mutated:
                tensors = [x for x in arguments if isinstance(x, Tensor)]
                tests = overlap.overlap_tests(tensors, self.mutated)
                shared = overlap.overlapping(tests, [x.data_ptr() for x in tensors])
                arguments = overlap.with_copies(arguments, shared)
            return self._run_body(ReferenceCall, arguments)

    def make_plan(
        self, card: Card, arguments: Sequence[Any], builder_type: type[PlanBuilder] = PlanBuilder
    ) -> Plan:
        """Checks a call and plans it. It reads no tensor's memory, so meta tensors will do."""
        specs: list[TensorSpec] = []
        converted = to_specs(arguments, specs)
        if self.may_alias:
            first, second = self.may_alias
            if arguments[first].data_ptr() == arguments[second].data_ptr():
                specs[second].buffer = first
        device = specs[0].device
        check = Checker(self.title, device, True)
        builder = builder_type(card, device, len(specs))
        result = self.body(PlanningCall(check, builder), *converted)
        for spec in specs:
            if spec.device != device:
                raise check.error("every tensor", f"on {device}", spec.device)
            if spec.misalignment and spec.misalignment % spec.itemsize:
                raise check.error("every tensor", "at a multiple of its element size", spec)
        return builder.finish(result)

    def _plan(
        self, executor: Executor, key: Any, arguments: Sequence[Any], tensors: list[Tensor]
    ) -> PlannedCall:
        plan = self.make_plan(executor.card, arguments)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("planned %s%s\n%s", self.name, tuple(to_specs(arguments, [])), plan)
        executor.prepare(plan)
        planned = plan, overlap.overlap_tests(tensors, self.mutated)
        executor.plans.add(key, planned)
        return planned

    def register(self) -> Callable[..., Any]:
        """Returns the function that users call."""

        @functools.wraps(self.body)
        def call(*arguments: Any, **options: Any) -> Any:
            return overload(*arguments, **options)

        call.__signature__ = self.signature  # type: ignore[attr-defined]
        call.__annotations__ = {n: t for n, t in call.__annotations__.items() if n != "call"}
        del call.__wrapped__
        define(call, [self.names[i] for i in self.mutated])
        self.overload = overload = getattr(torch.ops.sdm, self.name).default
        LIBRARY.impl(self.name, self.autograd_kernel, "Autograd", with_keyset=True)
        if self.mutated:
            LIBRARY.impl(self.name, self.version_bump_kernel, "ADInplaceOrView", with_keyset=True)
        for backend in ("CPU", "CUDA"):
            LIBRARY.impl(self.name, self.backend_kernel, backend)
        torch.library.register_fake(overload, self.fake_kernel, lib=LIBRARY)
        if self.returns_list:
            torch.library.register_vmap(overload, self.vmap_rule, lib=LIBRARY)
        OPS[self.name] = self
        return call


for _kernel in (Op.autograd_kernel, Op.version_bump_kernel, Op.backend_kernel):
    internals.hide_from_dynamo(_kernel)


def define(function: Callable[..., Any], mutates: Sequence[str] = ()) -> None:
    """Declares the op that has this function's name and signature."""
    schema = torch.library.infer_schema(function, mutates_args=mutates)
    LIBRARY.define(function.__name__ + schema, tags=(torch.Tag.pt2_compliant_tag,))


def op(
    mutates: Sequence[str] = (),
    may_alias: tuple[str, str] | None = None,
    gradients: autograd.Formula | None = None,
    title: str | None = None,
    stands_for: str | None = None,
) -> Callable[[Callable[Concatenate[Call, _P], _Result]], Callable[_P, _Result]]:
    """Makes a function the body of the op of its name, and replaces it by a call of that op.

    call.py says what a body does. The op's schema is the body's signature without `call`.

    Args:
        mutates: The tensors that the op writes.
        may_alias: Two tensors whose plan depends on whether they start at one address.
        gradients: The autograd formula. Without one, a backward through the op raises.
        title: The name that errors give, for a helper op that users know by another.
        stands_for: The public op whose forward this helper is.
    """
    return lambda body: Op(body, mutates, may_alias, gradients, title, stands_for).register()


def ops_to_save(*functions: Callable[..., Any]) -> list[Any]:
    """What a selective-checkpoint policy lists, to keep these functions' results for the backward.

    A policy sees the ops that run beneath autograd. For `memory_scan` that is a helper, which also
    returns what the backward needs.

    Args:
        functions: Ops of this package, as `sdm_ops.f` or `torch.ops.sdm.f`. `fp8_linear` stands for
            `FP8Linear` too, frozen or not.

    Raises:
        ValueError: For anything else.

    Example:
        >>> from torch.utils.checkpoint import create_selective_checkpoint_contexts
        >>> kept = [torch.ops.aten.mm.default, *ops_to_save(memory_scan, product_key_topk)]
        >>> context_fn = lambda: create_selective_checkpoint_contexts(kept)
    """
    overloads = []
    for function in functions:
        name = getattr(function, "__name__", "").removesuffix(".default")
        found = [op.overload for op in OPS.values() if name in (op.name, op.stands_for)]
        if not found:
            raise ValueError(f"ops_to_save: expected an op of sdm_ops, got {function!r}")
        overloads += found
    return overloads


@op()
def _no_gradient(
    call: Call, gradient: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Stands for a gradient that op `name` lacks. It can be traced, and raises when it is run."""
    call.run(autograd.refuse_gradient, lambda _, name: autograd.refuse_gradient(name), name)
    return call.empty(shape, dtype)
