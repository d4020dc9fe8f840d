"""Recognises RMSNorm and SwiGLU in a graph of ATen ops, however a model has written them.

An expression is read as a product of factors, in any order, and casts between floats are skipped.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..runtime.checks import is_known
from ..runtime.dtypes import FLOATS
from .inputs import BLOCK

aten = torch.ops.aten


class _Sigmoid(NamedTuple):
    of: Any


class Norm(NamedTuple):
    x: Node
    weight: Node
    eps: float
    inverse_rms: Node


def value_of(node: Node) -> Any:
    """The fake tensor that was traced."""
    return node.meta["val"]


def are_alike(a: Any, b: Any) -> bool:
    """Whether both are tensors of one shape and dtype, whatever any symbolic sizes are."""
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return False
    x, y = value_of(a), value_of(b)
    if not (torch.is_tensor(x) and torch.is_tensor(y) and (x.dtype, x.ndim) == (y.dtype, y.ndim)):
        return False
    return all(is_known(m == n) for m, n in zip(x.shape, y.shape, strict=True))


def _uncast(node: Any) -> Any:
    while isinstance(node, Node) and node.target is torch.ops.prims.convert_element_type.default:
        source: Any = node.args[0]
        if value_of(source).dtype not in FLOATS or value_of(node).dtype not in FLOATS:
            break
        node = source
    return node


def _operands(node: Any, *ops: Any) -> tuple[Any, ...]:
    """Those of `node`, if it is one of these ops, and otherwise none."""
    node = _uncast(node)
    is_match = isinstance(node, Node) and getattr(node.target, "overloadpacket", None) in ops
    return tuple(map(_uncast, node.args)) if is_match and not node.kwargs else ()


def _added_to_one(node: Any) -> Any:
    match _operands(node, aten.add):
        case (1, other) | (other, 1):
            return other
    return None


def _sigmoid_with_denominator(node: Any) -> _Sigmoid | None:
    """For `1 + exp(-x)`."""
    for exponent in _operands(_added_to_one(node), aten.exp):
        for x in _operands(exponent, aten.neg):
            return _Sigmoid(x)
    return None


def _factors(node: Any, depth: int = 4) -> list[Any]:
    node = _uncast(node)
    if depth and (operands := _operands(node, aten.mul)):
        return [factor for x in operands for factor in _factors(x, depth - 1)]
    for x in _operands(node, aten.sigmoid):
        return [_Sigmoid(x)]
    for x in _operands(node, aten.silu):
        return [x, _Sigmoid(x)]
    match _operands(node, aten.div, aten.reciprocal):
        case (*numerator, denominator) if sigmoid := _sigmoid_with_denominator(denominator):
            return [*numerator, sigmoid]
    return [] if node == 1 else [node]


def _without(factors: list[Any], *known: Any) -> list[Any] | None:
    """None unless each known factor is among them."""
    left = list(factors)
    for factor in known:
        if factor not in left:
            return None
        left.remove(factor)
    return left


def _gate_of(factors: list[Any]) -> Any:
    return next((factor.of for factor in factors if isinstance(factor, _Sigmoid)), None)


def find_swiglu(node: Node) -> tuple[Node, Node] | None:
    """`gate` and `up`, if this is `silu(gate) * up`."""
    factors = _factors(node)
    gate = _gate_of(factors)
    match _without(factors, gate, _Sigmoid(gate)):
        case [up] if are_alike(gate, node) and are_alike(up, node):
            return gate, up
    return None


def _is_silu_slope(node: Any, gate: Node) -> bool:
    """Whether this is `1 + gate * (1 - sigmoid(gate))`."""
    match _without(_factors(_added_to_one(node)), gate):
        case [complement]:
            match _operands(complement, aten.sub):
                case (1, sigmoid):
                    return _factors(sigmoid) == [_Sigmoid(gate)]
    return False


def find_swiglu_backward(node: Node) -> tuple[Node, Node, Node] | None:
    """The result's gradient, `gate` and `up`, if this is the gradients of those two, joined."""
    match _operands(node, aten.cat):
        case ([of_gate, of_up], dim) if dim in (-1, value_of(node).ndim - 1):
            pass
        case _:
            return None
    if not (found := find_swiglu(of_up)) or value_of(of_up).dtype != value_of(node).dtype:
        return None
    gate, gradient = found
    match _without(_factors(of_gate), gradient, _Sigmoid(gate)):
        case [up, slope] if _is_silu_slope(slope, gate):
            pass
        case [slope, up] if _is_silu_slope(slope, gate):
            pass
        case _:
            return None
    has_whole_blocks = is_known(value_of(gate).shape[-1] % BLOCK == 0)
    return (gradient, gate, up) if has_whole_blocks and are_alike(up, gate) else None


def _mean_square_of(node: Any) -> Any:
    """`x`, if this is the mean of its squares along the last dimension, which stays."""
    match _operands(node, aten.mean):
        case (squares, [dim], True) if dim in (-1, value_of(squares).ndim - 1):
            match _operands(squares, aten.pow), _operands(squares, aten.mul):
                case (x, 2), _:
                    return x
                case _, (x, same) if x is same:
                    return x
    return None


def find_rms_norm(node: Node) -> Norm | None:
    factors = _factors(node, depth=2)
    for inverse_rms in factors:
        for argument in _operands(inverse_rms, aten.rsqrt):
            match _operands(argument, aten.add):
                case (mean_square, float(eps)) if eps >= 0:
                    x = _mean_square_of(mean_square)
                case _:
                    continue
            match _without(factors, inverse_rms, x):
                case [Node() as weight] if are_alike(x, node) and _is_a_row(weight, x):
                    return Norm(x, weight, eps, inverse_rms)
    return None


def _is_a_row(weight: Node, x: Node) -> bool:
    row, width = value_of(weight), value_of(x).shape[-1]
    is_vector = torch.is_tensor(row) and row.ndim == 1 and row.dtype in FLOATS
    return is_vector and is_known(row.shape[0] == width)
