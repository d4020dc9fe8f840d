"""`use_gated_delta`: runs the gated delta layers of Qwen's models on our ops.

Such a layer's `forward` calls functions of its module by name. Each swapped layer gets a copy of
that `forward` in which those names mean ours, so transformers still looks after its caches.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from ..delta.conv_ops import causal_conv1d
from ..delta.inputs import Tokens
from ..delta.layer import Sizes
from ..delta.norm import _gated_norm
from ..delta.ops import gated_delta_scan, gated_delta_step
from ..runtime.checks import error_message

_LAYERS = "Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"
_SILU = "silu", "swish"


# Documents. `sdm_starts [B, T]` marks each token that starts one, but for a row's first.


def _pass_positions(block: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
    """A decoder layer would keep them from its gated delta net."""
    return arguments, options | {"sdm_positions": options.get("position_ids")}


def _starts(x: Tensor, positions: Tensor | None, options: dict[str, Any]) -> Tensor | None:
    """Padding has positions too, so they mark documents only where there is no mask."""
    B, T = x.shape[:2]
    if T <= 1:
        return None
    if (offsets := options.pop("cu_seq_lens_q", None)) is not None:
        starts = x.new_zeros(B * T + 1, dtype=torch.bool).index_fill_(0, offsets.long(), True)
        return F.pad(starts[:-1].view(B, T)[:, 1:], (1, 0))
    if (labels := options.get("seq_idx")) is not None:
        return F.pad(labels.diff() != 0, (1, 0))
    if positions is None or positions.dim() != 2 or options.get("attention_mask") is not None:
        return None
    return F.pad(positions.diff() <= 0, (1, 0)).expand(B, T)


def _offsets(starts: Tensor, T: int) -> Tensor:
    """The `cu_seqlens` of the rows laid end to end, each with `T` tokens that end as these do."""
    starts = F.pad(F.pad(starts, (T - starts.shape[1], 0))[:, 1:], (1, 0), value=True).flatten()
    numbers = torch.arange(1, len(starts) + 2, device=starts.device)
    return torch.searchsorted(starts.cumsum(0), numbers)


def _in_one_row(x: Tensor) -> Tensor:
    return x.flatten(0, 1)[None]


# What the layers call. Their convolutions take `[B, C, T]`.


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    sdm_starts: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if sdm_starts is None:
        return causal_conv1d(x.mT, weight, bias, silu=True).mT
    offsets = _offsets(sdm_starts, x.shape[2])
    return causal_conv1d(_in_one_row(x.mT), weight, bias, offsets, silu=True).view_as(x.mT).mT


def _conv_update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, _: str) -> Tensor:
    inputs = torch.cat([state.mT.to(x.dtype), x.mT], 1).mT
    state.copy_(inputs[..., x.shape[2] :])
    return _conv(inputs, weight, bias)[..., -x.shape[2] :]


def _conv_with_cache(conv: Any, x: Tensor, cache: Any, layer: int, **options: Any) -> Tensor:
    inputs = x
    if cache is not None:
        inputs = cache.update_conv_state(x, layer, conv_kernel_size=conv.kernel_size[0])
    return _conv(inputs, conv.weight[:, 0], conv.bias, **options)[..., -x.shape[2] :]


def _scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    output_final_state: bool, use_qk_l2norm_in_kernel: bool, sdm_starts: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    scan = partial(gated_delta_scan, normalize_qk=use_qk_l2norm_in_kernel)
    if sdm_starts is not None and initial_state is None and not output_final_state:
        packed = Tokens(*map(_in_one_row, (q, k, v, g, beta)))
        y, _final = scan(*packed, cu_seqlens=_offsets(sdm_starts, v.shape[1]))
        return y.view_as(v), None
    if sdm_starts is not None:  # a cache has one state for each row, so a document clears it
        g = g.masked_fill(sdm_starts[:, : g.shape[1], None], -torch.inf)
    # The cache is about to overwrite its state, which a backward would read.
    state = initial_state if initial_state is None else initial_state.clone()
    y, final = scan(q, k, v, g, beta, state, return_state=output_final_state)
    return y, final if output_final_state else None


def _step(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    state = options["initial_state"]
    if state is None or torch.is_grad_enabled():
        options["sdm_starts"] = None
        return _scan(q, k, v, **options)
    pool = state.to(torch.promote_types(state.dtype, torch.float32), copy=True)
    rows, normalize = (
        torch.arange(len(pool), device=pool.device),
        options["use_qk_l2norm_in_kernel"],
    )
    y = gated_delta_step(pool, rows, q, k, v, options["g"], options["beta"], normalize_qk=normalize)
    return y, pool


_RULES = {"torch_chunk_gated_delta_rule": _scan, "torch_recurrent_gated_delta_rule": _step}
# Later releases of transformers call the first of these, and earlier ones the other two.
_CONVS = {
    "causal_conv1d_forward": _conv_with_cache,
    "causal_conv1d_fn": _conv,
    "causal_conv1d_update": _conv_update,
}
_FORWARDS: dict[type, Callable[..., Tensor]] = {}


def _with_our_functions(function: Any) -> Any:
    """A copy of `function`, and of each decorator's wrapper around it."""
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        ours = CellType(_with_our_functions(inner))
        cells = tuple(ours if cell.cell_contents is inner else cell for cell in cells)
    else:
        # Without the module's name, by which torch.compile would find the module's own functions.
        names = {name: x for name, x in names.items() if name != "__name__"} | _RULES | _CONVS
    code = function.__code__.replace()  # torch.compile keeps its graphs by the code object
    copy = FunctionType(code, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _our_forward(kind: Any) -> Callable[..., Tensor]:
    """One copy for each class of layer."""
    if kind not in _FORWARDS:
        _FORWARDS[kind] = _with_our_functions(kind.forward)
    return _FORWARDS[kind]


def _forward(
    layer: Any, hidden_states: Tensor, *arguments: Any, sdm_positions: Tensor | None = None,
    **options: Any,
) -> Tensor:  # fmt: skip
    starts = _starts(hidden_states, sdm_positions, options)
    return _our_forward(type(layer))(layer, hidden_states, *arguments, sdm_starts=starts, **options)


def _norm_forward(norm: Any, y: Tensor, gate: Tensor) -> Tensor:
    return _gated_norm(y[:, None], gate[:, None], norm.weight, norm.variance_epsilon)[:, 0]


def _forward_attribute(module: nn.Module) -> str:
    """An offloaded module's `forward` is accelerate's, which calls this other one."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _has_own_forward(module: nn.Module) -> bool:
    found = getattr(module, _forward_attribute(module))
    is_ours = getattr(found, "func", None) in (_forward, _norm_forward)
    return is_ours or getattr(found, "__func__", None) is type(module).forward


def _check(name: str, layer: Any) -> None:
    def refusal(what: str, expected: str, got: object) -> ValueError:
        return ValueError(error_message("use_gated_delta", f"{what} of {name}", expected, got))

    heads = layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    sizes = Sizes(*heads, layer.conv_kernel_size)
    for size, expected in sizes.unmet_expectations().items():
        raise refusal(size, expected, getattr(sizes, size))
    if layer.activation not in _SILU:
        raise refusal("the activation", "to be SiLU", layer.activation)
    if not _has_own_forward(layer):
        raise refusal("the forward", "to be its class's", layer.forward)
    called = set(inspect.unwrap(type(layer).forward).__code__.co_names)
    if not (called >= _RULES.keys() and called & _CONVS.keys()):
        release = f"others in transformers {transformers.__version__}"
        raise refusal("the forward", "to call the functions that it does in 5.17 to 5.27", release)


def use_gated_delta(model: nn.Module) -> list[str]:
    """Puts the gated delta layers of one Qwen3-Next or Qwen3.5 model on our ops.

    Its weights and their names stay as they are, and no other model changes. Packed documents are
    kept apart, whether `cu_seq_lens_q`, `seq_idx` or `position_ids` mark them.

    Args:
        model: A loaded model, or any module that holds one.

    Returns:
        The names of those layers.

    Raises:
        ValueError: For a model with no such layer, or with one that the ops cannot run. The model
            is then left as it was.
    """
    layers = {name: x for name, x in model.named_modules() if type(x).__name__ in _LAYERS}
    if not layers:
        expected = "a model with the gated delta layers of Qwen3-Next or Qwen3.5"
        raise ValueError(f"use_gated_delta: expected {expected}, got {type(model).__name__}")
    for name, layer in layers.items():
        _check(name, layer)
    for name, layer in layers.items():
        attribute, norm = _forward_attribute(layer), layer.norm
        if isinstance(getattr(layer, attribute), partial):
            continue  # it is ours already
        _our_forward(type(layer))  # made now, so that torch.compile need not trace the copying
        setattr(layer, attribute, partial(_forward, layer))
        is_stock = type(norm).__module__ == type(layer).__module__ and _has_own_forward(norm)
        if is_stock and getattr(norm, "activation", "silu") in _SILU:
            setattr(norm, _forward_attribute(norm), partial(_norm_forward, norm))
        block = model.get_submodule(name.rpartition(".")[0])
        if getattr(block, "linear_attn", None) is layer:
            block.register_forward_pre_hook(_pass_positions, with_kwargs=True)
    return list(layers)
