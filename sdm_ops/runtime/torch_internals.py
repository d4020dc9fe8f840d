"""Every use of PyTorch's private API, so that a new version of PyTorch breaks only this file.

A test keeps such names out of the rest of the package.
"""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

# Dispatch.

DispatchMode = TorchDispatchMode
AFTER_AUTOGRAD = _C._after_autograd_keyset
AFTER_VERSION_BUMP = _C._after_ADInplaceOrView_keyset
below_autograd = _C._AutoDispatchBelowAutograd
below_version_bump = _C._AutoDispatchBelowADInplaceOrView
no_autocast = _C._DisableAutocast
increment_versions = _C._increment_version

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
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def schema_of(overload: Any) -> Any:
    return overload._schema


# Tracing.


def traced_inputs() -> list[Tensor]:
    """The fake inputs that Dynamo has met so far in the graph that it is tracing."""
    context: Any = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    tracked = (shape_env and shape_env.tracked_fakes) or ()
    given = [x.fake for x in tracked if getattr(x.source, "member", None) != "_base"]
    return [fake for fake in given if isinstance(fake, Tensor)]


def share_storage(a: Tensor, b: Tensor) -> bool:
    return _C._is_alias_of(a, b)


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

    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule, lib=library)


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

any_requires_grad = _C._any_requires_grad

# Like one of PyTorch's own nodes, it acts on one level of `torch.func`'s transforms at a time.
AutogradNode: Any = _SingleLevelFunction
allow_autograd_nodes = enable_single_level_autograd_function


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def differentiation_enabled() -> Iterator[None]:
    """Inside a node's forward, lets the outer levels of `torch.func` differentiate it in turn."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def allow_in_place_history(view: Tensor) -> None:
    """Autograd refuses to record a write to a view from `unbind`, or one made under `no_grad`."""
    if view._base is not None:
        _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.DEFAULT)


# Tensors, modules and pytrees.


class LazyTensor(Tensor):
    """Has a shape, a dtype and a device. Any op on it runs on what `compute` returns."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def of_shape(cls, shape: tuple[int, ...], like: Tensor) -> Self:
        return cls._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def compute(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _pytree.tree_map_only(LazyTensor, lambda x: x.compute(), (args, kwargs))
        return op(*args, **kwargs or {})


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place, but for a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether nothing has wrapped, hooked or sharded this layer, so that it need not be called."""
    is_whole = type(module) is kind and type(module.weight) is nn.Parameter
    return is_whole and not (module._forward_hooks or module._forward_pre_hooks)


register_pytree_node = _pytree.register_pytree_node
GetAttrKey: Any = _pytree.GetAttrKey


# CUDA.

# A CPU build of PyTorch lacks these two.
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(_C, "_cuda_getDevice", None)

# `torch.empty_strided(shape, strides, dtype)` without the dispatcher, which halves its cost.
empty_on_current_gpu = _C._dynamo.guards._empty_strided_cuda

# `os.environ.get` raises and catches a KeyError for an unset name, which costs a microsecond.
raw_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


# The bench's baselines and timer.

scaled_mm = torch._scaled_mm
grouped_mm = torch._grouped_mm
spin_gpu = torch.cuda._sleep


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
    from torch.distributed.tensor import DTensor, _dtensor_spec, _op_schema

    return SimpleNamespace(
        DTensorSpec=_dtensor_spec.DTensorSpec,
        OpSpec=_op_schema.OpSpec,
        OpStrategy=_op_schema.OpStrategy,
        RuntimeSchemaInfo=_op_schema.RuntimeSchemaInfo,
        register_op_strategy=DTensor._op_dispatcher.sharding_propagator.register_op_strategy,
    )
