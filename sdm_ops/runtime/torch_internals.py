"""Every use of PyTorch's private API, so that a new version of PyTorch breaks only this file.

A test keeps such names out of the rest of the package. Each is bound by `bind`, so a release that
lacks one still imports.
"""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .private_names import Missing, bind

_C: Any = torch._C

# Dispatch.

DispatchMode = bind("torch.utils._python_dispatch:TorchDispatchMode")
AFTER_AUTOGRAD = bind("torch._C:_after_autograd_keyset")
AFTER_VERSION_BUMP = bind("torch._C:_after_ADInplaceOrView_keyset")
below_autograd = bind("torch._C:_AutoDispatchBelowAutograd")
below_version_bump = bind("torch._C:_AutoDispatchBelowADInplaceOrView")
no_autocast = bind("torch._C:_DisableAutocast")
increment_versions = bind("torch._C:_increment_version")

_only_backend_is_left: dict[int, bool] = {}


def only_backend_is_left(keyset: Any) -> bool:
    """Whether no mode, subclass or transform lies between autograd and the CPU or CUDA kernel."""
    bits = keyset.raw_repr()
    if bits not in _only_backend_is_left:
        next_key = (keyset & AFTER_AUTOGRAD).remove(_C.DispatchKey.ADInplaceOrView)
        backends = (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)
        _only_backend_is_left[bits] = next_key.highestPriorityTypeId() in backends
    return _only_backend_is_left[bits]


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from tracing `function` and all that it calls, at no cost to a call.

    `torch.compiler.disable` would import Dynamo, which takes seconds, and wrap each call.
    """
    names = "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP"
    set_strategy, strategy, skip = parts = [bind(f"torch._C:_dynamo.eval_frame.{x}") for x in names]
    if not any(isinstance(part, Missing) for part in parts):
        set_strategy(function.__code__, strategy(skip, skip))


def schema_of(overload: Any) -> Any:
    return overload._schema


# Tracing.


def _tracked_inputs() -> list[Any]:
    context: Any = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    tracked = (shape_env and shape_env.tracked_fakes) or ()
    given = [x for x in tracked if getattr(x.source, "member", None) != "_base"]
    return [x for x in given if isinstance(x.fake, Tensor)]


def traced_inputs() -> list[Tensor]:
    """The fake inputs that Dynamo has met so far in the graph that it is tracing."""
    return [x.fake for x in _tracked_inputs()]


def guard_storage_offset(fake_input: Tensor) -> None:
    """Dynamo will compile again for an input that starts elsewhere in its allocation."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    for tracked in _tracked_inputs():
        if tracked.fake is fake_input:
            offset = TensorPropertySource(tracked.source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


share_storage = bind("torch._C:_is_alias_of")


def specialize(size: Any) -> bool:
    """Makes the graph depend on the present value of each symbol in `size`, if they have values."""
    if not isinstance(size, torch.SymInt):
        return True
    if size.node.hint is None:
        return False
    for symbol in size.node.expr.free_symbols:
        size.node.shape_env.evaluate_expr(symbol)
    return True


def is_of_same_trace(a: Any, b: Any) -> bool:
    """Dynamo and the compiler after it each have fake tensors of their own."""
    return getattr(a, "fake_mode", None) is b.fake_mode


def example_value(size: Any) -> int:
    """A size in the call that is being traced, or 0 if it depends on data. It adds no guard."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def distinct_sizes() -> Any:
    """Within it, sizes that happen to be equal when they are traced need not stay so."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def reroute_in_aot_inductor(overload: Any, replacement: Callable[..., Any], library: Any) -> None:
    """Only AOTInductor's graphs get `replacement`, which takes the op's positional arguments."""

    def rule(mode: Any, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        inductor: Any = sys.modules.get("torch._inductor.virtualized")
        if inductor is None or inductor.V.aot_compilation is not True:
            return mode.__torch_dispatch__(function, types, arguments, options)
        with mode:
            return replacement(*arguments)

    mode = bind("torch._subclasses.functional_tensor:FunctionalTensorMode")
    if not isinstance(mode, Missing):
        torch.library.register_torch_dispatch(overload, mode, rule, lib=library)


# Inductor.

_waiting_rewrites: list[tuple[Any, Callable[[Any, Any], None]]] = []


def rewrite_in_inductor(overload: Any, rewrite: Callable[[Any, Any], None]) -> None:
    """Inductor will call `rewrite(match, node)` for each call of the op, after autograd."""
    _waiting_rewrites.append((overload, rewrite))


def hand_rewrites_to_inductor() -> None:
    """Inductor takes seconds to import, so this waits until it has been. Each fake calls it."""
    passes: Any = sys.modules.get("torch._inductor.fx_passes.post_grad")
    while _waiting_rewrites and hasattr(passes, "pass_patterns"):
        matcher = sys.modules["torch._inductor.pattern_matcher"]
        overload, rewrite = _waiting_rewrites.pop()
        register = matcher.register_graph_pattern(
            matcher.CallFunctionVarArgs(overload), pass_dict=passes.pass_patterns[1]
        )
        register(lambda match, *_, rewrite=rewrite, **__: rewrite(match, match.output_node()))


def add_to_inductor_cache_key(name: str, value: str) -> None:
    """Inductor's caches hash this table, which is meant for code that they cannot see."""
    config = bind("torch._inductor.config")
    table = getattr(config, "unsafe_marked_cacheable_functions", None)
    if table is not None and table.get(name) != value:
        config.unsafe_marked_cacheable_functions = table | {name: value}


def replace_traced(match: Any, function: Callable[..., Any], operands: list[Any]) -> None:
    """Puts the ops that `function` calls in place of a match. An operand is a node or None."""

    def with_absent(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return function(*(None if x is None else next(given) for x in operands))

    match.replace_by_example(with_absent, [x for x in operands if x is not None])


def keep_traced_strides(node: Any) -> None:
    """For a node with new arguments: Inductor lays each out as it was in eager code."""
    values = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    node.meta["eager_input_vals"] = values


# Autograd.

any_requires_grad = bind("torch._C:_any_requires_grad")

# Like one of PyTorch's own nodes, it acts on one level of `torch.func`'s transforms at a time.
AutogradNode = bind("torch.autograd.function:_SingleLevelFunction")
allow_autograd_nodes = bind("torch._functorch.utils:enable_single_level_autograd_function")
_graph_task_id = bind("torch._C:_current_graph_task_id")


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def differentiation_enabled() -> Iterator[None]:
    """Inside a node's forward, lets the outer levels of `torch.func` differentiate it in turn."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def in_backward() -> bool:
    return _graph_task_id() != -1


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def allow_in_place_history(view: Tensor) -> None:
    """Autograd refuses to record a write to a view from `unbind`, or one made under `no_grad`."""
    if view._base is not None:
        _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.DEFAULT)


# Tensors, modules and pytrees.

_map_only = bind("torch.utils._pytree:tree_map_only")


class LazyTensor(Tensor):
    """Has a shape, a dtype and a device. Any op on it runs on what `compute` returns."""

    __torch_function__ = bind("torch._C:_disabled_torch_function_impl")

    @classmethod
    def of_shape(cls, shape: Sequence[int], like: Tensor) -> Self:
        return cls._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def compute(self) -> Tensor:
        raise NotImplementedError

    def refuse_write(self) -> None:
        """Is called before an op writes to it. The write would reach only a temporary."""

    @classmethod
    def as_view(cls, computed: Tensor) -> Tensor:
        """What an op that makes a view returns."""
        return computed

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                _map_only(LazyTensor, lambda x: x.refuse_write(), given.get(argument.name))
        args, kwargs = _map_only(LazyTensor, lambda x: x.compute(), (args, kwargs))
        result = op(*args, **kwargs or {})
        return _map_only(Tensor, cls.as_view, result) if op.is_view else result


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook of its own, or one on all modules, runs around the module's forward."""
    shared = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
    )


def register_pytree_node(*arguments: Any, **options: Any) -> None:
    """Without it, only exporting a program that takes such an object fails."""
    if not isinstance(register := bind("torch.utils._pytree:register_pytree_node"), Missing):
        register(*arguments, **options)


GetAttrKey = bind("torch.utils._pytree:GetAttrKey")


# CUDA.

# A CPU build of PyTorch lacks these two.
current_raw_stream = bind("torch._C:_cuda_getCurrentRawStream")
current_device = bind("torch._C:_cuda_getDevice")

# `torch.empty_strided(shape, strides, dtype)` without the dispatcher, which halves its cost.
empty_on_current_gpu = bind("torch._C:_dynamo.guards._empty_strided_cuda")

# `os.environ.get` raises and catches a KeyError for an unset name, which costs a microsecond.
raw_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


# The bench's baselines and timer.

scaled_mm = bind("torch:_scaled_mm")
grouped_mm = bind("torch:_grouped_mm")
spin_gpu = bind("torch.cuda:_sleep")


def flex_backward_tiles(block: int) -> Any:
    """FlexAttention drops its tiles if they do not divide a block, before it reads a user's own.

    What is compiled within this has some that do, for `kernel_options` to replace.
    """
    from unittest import mock

    from torch._inductor.choices import InductorChoices

    usual = InductorChoices.get_flex_attention_bwd_configs
    sides = "block_m1", "block_n1", "block_m2", "block_n2"

    def capped(*arguments: Any) -> list[Any]:
        return [
            dataclasses.replace(x, **{side: min(getattr(x, side), block) for side in sides})
            for x in usual(*arguments)
        ]

    return mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", capped)


@functools.cache
def dtensor() -> Any:
    """What a sharding rule is made of. It is slow to import, so it waits until it is asked for."""
    package = "torch.distributed.tensor"
    return SimpleNamespace(
        DTensorSpec=bind(f"{package}._dtensor_spec:DTensorSpec"),
        OpSpec=bind(f"{package}._op_schema:OpSpec"),
        OpStrategy=bind(f"{package}._op_schema:OpStrategy"),
        RuntimeSchemaInfo=bind(f"{package}._op_schema:RuntimeSchemaInfo"),
        register_op_strategy=bind(
            f"{package}:DTensor._op_dispatcher.sharding_propagator.register_op_strategy"
        ),
    )
