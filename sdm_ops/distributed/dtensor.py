"""Importing this module lets the memory, gated delta, attention and FP8 ops take DTensors.

docs/distributed.md is its reference. PyTorch's `register_sharding` does not serve: it picks the
cheapest placements, which may mean updating a redistributed copy of a pool.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from ..gemm.inputs import BLOCK
from ..memory.inputs import Gradients
from ..runtime import torch_internals

__all__: list[str] = []

_DTENSOR = torch_internals.dtensor()

# Where a tensor is on one axis of the mesh: split along a dimension, in terms to sum, or whole.
_Place = int | Partial | None
_Arguments = dict[str, Any]  # by name, with a DTensorSpec for each tensor
_STATE = {"pool", "k_cache", "v_cache", "kv_cache", "out", "lse"}  # arguments that are never moved
_SAVED = {"u", "triangles", "log_sums"}  # by which a backward knows its forward's split
_TOKENS = dict.fromkeys(("k_idx", "k", "v", "beta", "g", "q_idx", "q"), 2)
_DELTA_TOKENS = ["q", "k", "v", "g", "beta"]


class _Split(NamedTuple):
    """One way to share an op among ranks. Arguments that it does not name are whole."""

    inputs: dict[str, Any]
    outputs: list[_Place]
    unit: int = 0  # if not 0, the first input's pieces must be equal, and a multiple of it


def _quantize(x: _Arguments) -> list[_Split]:
    dim, unit = x["x"].ndim - 2, BLOCK * (x.get("block_rows") == BLOCK)
    return [_Split({"x": dim}, [dim, dim], unit)] if dim >= 0 else []


def _caches(x: _Arguments) -> dict[str, int]:
    """With the scales, unless they broadcast over the heads."""
    scales = [n for n in ("k_scale", "v_scale") if x.get(n) and math.prod(x[n].shape[-1:]) > 1]
    return {"k_cache": 2, "v_cache": 2, "kv_cache": 3, **dict.fromkeys(scales, -1)}


def _attention(x: _Arguments) -> list[_Split]:
    queries = {"q": 1, "sinks": 0, "out": 1, "lse": 1}
    if x["k_cache"].shape[2] == 1:  # as in latent attention: every rank has the whole cache
        return [_Split(queries, [1, 1])]
    return [_Split(_caches(x) | queries, [1, 1], unit=1)]


def _self_attention(x: _Arguments) -> list[_Split]:
    """By head and by batch. The ranks must divide the KV heads, which the first name checks."""
    splits = [
        _Split(dict.fromkeys("kvq", 2) | {"sinks": 0}, [2, 2], unit=1),
        _Split(dict.fromkeys("kvq", 0), [0, 0]),
    ]
    return splits[:1] if x.get("cu_seqlens") else splits


def _self_attention_backward(x: _Arguments) -> list[_Split]:
    names = ["q", "k", "v", "sinks"] if x["sinks"] else ["q", "k", "v"]
    return [
        _Split(
            inputs | dict.fromkeys(("result", "d_result", "log_sums", "d_log_sums"), dim),
            [inputs.get(name, Partial()) for name in names],
            unit,
        )
        for inputs, (dim, _), unit in _self_attention(x)
    ]


def _topk(x: _Arguments, names: list[str], outputs: int) -> list[_Split]:
    """Along any dimension but the scores' own."""
    dims = range(x[names[0]].ndim - 1)
    return [_Split(dict.fromkeys(names, dim), [dim] * outputs) for dim in dims]


def _scan_splits(x: _Arguments) -> list[_Split]:
    """By head, by column and by batch. The outputs are y, the final bank, u and u's scales."""
    own_banks = {"bank": 0} if x["bank"].ndim == 4 else {}
    splits = [
        _Split({"bank": -3, **_TOKENS}, [2, 1, 1, 1]),
        _Split({"bank": -1, "v": 3}, [3, 3, 3, Partial()]),  # each rank keeps its own scales
        _Split(dict.fromkeys(_TOKENS, 0) | own_banks, [0, 0, 0, 0]),
    ]
    return splits[:2] if x.get("cu_seqlens") else splits


def _scan(x: _Arguments) -> list[_Split]:
    if x.get("return_bank"):
        return _scan_splits(x)
    return [_Split(s.inputs, [s.outputs[0], None, *s.outputs[2:]]) for s in _scan_splits(x)]


def _scan_backward(x: _Arguments) -> list[_Split]:
    """A gradient is placed as its input is. Where that is whole, each rank has a term of it."""
    splits = []
    for inputs, outputs, _ in _scan_splits(x):
        saved = dict(zip(("dy", "d_final", "u", "u_units"), outputs, strict=True))
        gradients = [inputs.get(name, Partial()) for name in Gradients._fields]
        if isinstance(gradients[0], int):
            gradients[0] %= x["bank"].ndim
        splits.append(_Split(inputs | saved, gradients))
    return splits


def _step(x: _Arguments) -> list[_Split]:
    return [_Split({"pool": 1, **_TOKENS}, [2]), _Split({"pool": 3, "v": 3}, [3])]


def _delta_splits(x: _Arguments) -> list[_Split]:
    """By head and by batch. The outputs are y, the final state, and the two that are kept."""
    splits = [
        _Split(dict.fromkeys(_DELTA_TOKENS, 2) | {"state": 1}, [2, 1, 1, 1], unit=1),
        _Split(dict.fromkeys(_DELTA_TOKENS, 0) | {"state": 0}, [0, 0, 0, 0]),
    ]
    return splits[:1] if x.get("cu_seqlens") else splits


def _delta_scan(x: _Arguments) -> list[_Split]:
    if x.get("return_state"):
        return _delta_splits(x)
    return [s._replace(outputs=[s.outputs[0], None, *s.outputs[2:]]) for s in _delta_splits(x)]


def _delta_scan_backward(x: _Arguments) -> list[_Split]:
    names = [*_DELTA_TOKENS, "state"] if x["state"] else _DELTA_TOKENS
    saved = "dy", "d_final", "triangles", "weights"
    return [
        _Split(inputs | dict(zip(saved, outputs, strict=True)), [inputs[x] for x in names], unit)
        for inputs, outputs, unit in _delta_splits(x)
    ]


def _conv(x: _Arguments) -> list[_Split]:
    """By channel and by batch."""
    splits = [_Split({"x": 2, "weight": 0, "bias": 0}, [2]), _Split({"x": 0}, [0])]
    return splits[:1] if x.get("cu_seqlens") else splits


def _conv_backward(x: _Arguments) -> list[_Split]:
    names = ["weight", "bias"] if x["bias"] else ["weight"]
    return [
        _Split(inputs | {"dy": y}, [y, *(inputs.get(name, Partial()) for name in names)])
        for inputs, (y,), _ in _conv(x)
    ]


def _product(x: _Arguments) -> list[_Split]:
    return [_Split({"b": -2, "b_scale": -2, "bias": 0, "out": -1}, [x["a"].ndim - 1], BLOCK)]


def _linear(x: _Arguments) -> list[_Split]:
    """By output or by input features. The gradient of `x` in the one is a forward of the other."""
    return [
        _Split({"weight": 0, "bias": 0}, [x["x"].ndim - 1], BLOCK),
        _Split({"weight": 1, "x": -1, "bias": Partial()}, [Partial()], BLOCK),
    ]


def _frozen_linear(x: _Arguments) -> list[_Split]:
    return [
        _Split(
            split.inputs | {"weight_scale_inv": split.inputs["weight"]}, split.outputs, split.unit
        )
        for split in _linear(x)
    ]


def _linear_forward(x: _Arguments) -> list[_Split]:
    """The input's transpose and its scales are split where the input features are."""
    return [
        _Split(split.inputs, [*split.outputs, kept, kept], split.unit)
        for split, kept in zip(_linear(x), (None, 0), strict=True)
    ]


def _linear_backward(x: _Arguments) -> list[_Split]:
    dx = (Partial(), x["dy"].ndim - 1) if x["with_dx"] else (None, None)
    return [
        _Split({"weight": 0, "dy": -1}, [dx[0], 0], BLOCK),
        _Split({"weight": 1, "x": 0, "x_scale": 0}, [dx[1], 1], BLOCK),
    ]


_SPLITS: dict[str, Callable[[_Arguments], list[_Split]]] = {
    "product_key_topk": lambda x: _topk(x, ["scores"], 2),
    "_product_key_topk_backward": lambda x: _topk(x, ["slots", "d_values"], 1),
    "memory_scan": _scan,  # under inference_mode; with no rule, DTensor tries every placement
    "_memory_scan_forward": _scan,
    "_memory_scan_backward": _scan_backward,
    "memory_step": _step,
    "memory_write": _step,
    "gated_delta_scan": _delta_scan,
    "_gated_delta_scan_forward": _delta_scan,
    "_gated_delta_scan_backward": _delta_scan_backward,
    "gated_delta_step": lambda x: [_Split(dict.fromkeys(_DELTA_TOKENS, 2) | {"pool": 1}, [2], 1)],
    "causal_conv1d": _conv,
    "_causal_conv1d_backward": _conv_backward,
    "causal_conv1d_step": lambda x: [_Split({"pool": 2, "x": 2, "weight": 0, "bias": 0}, [2])],
    "paged_attention": _attention,
    "paged_attention_out": _attention,
    "topk_attention": _attention,
    "varlen_attention": _self_attention,
    "_varlen_attention_backward": _self_attention_backward,
    "append_kv": lambda x: [_Split(_caches(x) | {"k": 1, "v": 1}, [])],
    "append_kv_joined": lambda x: [_Split(_caches(x) | {"k": 1, "v": 1}, [])],
    "append_kv_rotary": lambda x: [_Split(_caches(x) | {"q": 1, "k": 1, "v": 1}, [1])],
    "merge_attention": lambda x: [_Split({"outs": 2, "lses": 2}, [1, 1])],
    "fp8_quantize": _quantize,
    **dict.fromkeys(("fp8_gemm", "fp8_gemm_grouped", "fp8_gemm_masked", "fp8_wgrad"), _product),
    **dict.fromkeys(("fp8_gemm_out", "fp8_gemm_grouped_out", "fp8_gemm_masked_out"), _product),
    "fp8_linear": _linear,
    "_fp8_linear_forward": _linear_forward,
    "_quantize_fp8_gemm": _frozen_linear,
    "_fp8_linear_backward": _linear_backward,
    "_fp8_linear_bias_gradient": lambda x: [_Split({"dy": -1}, [0])],
}


def _placement(place: _Place, ndim: int = 0) -> Placement:
    if isinstance(place, int):
        return Shard(place + ndim * (place < 0))
    return Replicate() if place is None else place


def _strategy(name: str, call: Any) -> Any:
    """On each axis of the mesh, follows the state's split, or else that of any argument."""
    schema, mesh = torch_internals.schema_of(call.op), call.get_mesh_from_args()
    given = {
        argument.name: x.strategies[0].output_spec if isinstance(x, _DTENSOR.OpStrategy) else x
        for argument, x in zip(schema.arguments, call.args_schema, strict=False)
    }
    tensors = {key: x for key, x in given.items() if isinstance(x, _DTENSOR.DTensorSpec)}
    splits = _SPLITS[name](given)
    returns_list = [str(x.type) for x in schema.returns] == ["List[Tensor]"]
    count = len(splits[0].outputs) if returns_list else len(schema.returns)
    whole = _Split({}, [None] * count)

    def due(split: _Split, key: str) -> Placement:
        return _placement(split.inputs.get(key), tensors[key].ndim)

    def follows(split: _Split, axis: int) -> bool:
        named = split.inputs.keys() & tensors.keys()
        leaders = named & _STATE or named & _SAVED or named
        return any(tensors[k].placements[axis] == due(split, k) for k in leaders)

    chosen = [next((s for s in splits if follows(s, axis)), whole) for axis in range(mesh.ndim)]
    for split in splits:
        ranks = math.prod(mesh.size(axis) for axis, s in enumerate(chosen) if s is split)
        key, dim = next(iter(split.inputs.items()))
        if ranks > 1 and split.unit and (size := tensors[key].shape[dim]) % (ranks * split.unit):
            expected = f"dimension {dim} of {key} to be a multiple of {ranks * split.unit}"
            raise ValueError(f"{name}: expected {expected} on {ranks} ranks, got {size}")

    inputs = []
    for key, x in tensors.items():
        placements = tuple(due(split, key) for split in chosen)
        if key in _STATE and placements != x.placements:
            raise ValueError(f"{name}: expected {key} placed as {placements}, got {x.placements}")
        inputs.append(_DTENSOR.DTensorSpec(mesh, placements, x.tensor_meta))
    outputs = tuple(
        _DTENSOR.DTensorSpec(mesh, tuple(_placement(split.outputs[i]) for split in chosen))
        for i in range(count)
    )
    result: Any = outputs[0] if count == 1 else outputs or None
    return _DTENSOR.OpStrategy([_DTENSOR.OpSpec(result, inputs, [[0.0]] * len(inputs))])


for _name in _SPLITS:
    # DTensor caches a choice by the tensors and by the arguments from `static_argnum` on.
    _DTENSOR.register_op_strategy(
        getattr(torch.ops.sdm, _name).default,
        functools.partial(_strategy, _name),
        _DTENSOR.RuntimeSchemaInfo(static_argnum=0),
    )
