"""The arguments that the gated delta ops share, and what makes them valid."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..common.requests import Requests, check_requests
from ..runtime.checks import Checker, is_known
from ..runtime.dtypes import FLOATS
from ..runtime.spec import TensorLike

HEAD_MULTIPLE, MAX_HEAD = 16, 256
MIN_WIDTH, MAX_WIDTH = 2, 4  # of a convolution
NORM_EPS = 1e-6
_TRIANGLE_BYTES, _WEIGHTS = 384, 8  # for each token and value head


class Tokens(NamedTuple, Generic[TensorLike]):
    """What each token brings, or the gradients of that."""

    q: TensorLike  # [B, T, Hk, K]
    k: TensorLike  # [B, T, Hk, K]
    v: TensorLike  # [B, T, Hv, V]
    g: TensorLike  # [B, T, Hv]
    beta: TensorLike  # [B, T, Hv]


class Scaling(NamedTuple):
    """What is done to `q` and `k` before the rule."""

    scale: float
    normalize: bool

    @classmethod
    def of(cls, q: Tensor, scale: float | None, normalize_qk: bool) -> "Scaling":
        return cls(q.shape[-1] ** -0.5 if scale is None else scale, normalize_qk)


class Ends(NamedTuple, Generic[TensorLike]):
    """The states `[N, Hv, K, V]` before and after each sequence, or their gradients."""

    initial: TensorLike | None
    final: TensorLike | None


class Prepared(NamedTuple, Generic[TensorLike]):
    """What the kernels make of each chunk before they carry the states, and keep for the backward.

    Each set of kernels lays out a head in its own way. A reference keeps nothing, so T is then 0.
    """

    triangles: TensorLike  # [B, Hv, T, ...], in the tokens' dtype
    weights: TensorLike  # [B, Hv, T, ...], in float32

    @classmethod
    def empty(
        cls, make: Callable[..., TensorLike], v: TensorLike, T: int
    ) -> "Prepared[TensorLike]":
        """`make(shape, dtype)` allocates."""
        rows = v.shape[0], v.shape[2], T
        triangles = make((*rows, _TRIANGLE_BYTES // v.dtype.itemsize), v.dtype)
        return cls(triangles, make((*rows, _WEIGHTS), torch.float32))


class Filter(NamedTuple, Generic[TensorLike]):
    """A depthwise convolution's parameters, or their gradients."""

    weight: TensorLike  # [C, width]
    bias: TensorLike | None  # [C]


def _check_head(check: Checker, name: str, size: int) -> None:
    check.within(name, size, HEAD_MULTIPLE, MAX_HEAD)
    if is_known(size % HEAD_MULTIPLE != 0):
        raise check.error(name, f"to be a multiple of {HEAD_MULTIPLE}", size)


def _check_tokens(check: Checker, x: Tokens[Tensor], requests: Requests[Tensor]) -> None:
    check.tensor("q", x.q, ("B", "T", "Hk", "K"), FLOATS)
    check.tensor("k", x.k, ("B", "T", "Hk", "K"), [x.q.dtype])
    check.tensor("v", x.v, ("B", "T", "Hv", "V"), [x.q.dtype])
    check.tensor("g", x.g, ("B", "T", "Hv"), FLOATS)
    check.tensor("beta", x.beta, ("B", "T", "Hv"), FLOATS)
    sizes = check.sizes
    _check_head(check, "K, the last size of q,", sizes["K"])
    _check_head(check, "V, the last size of v,", sizes["V"])
    if is_known(sizes["Hk"] == 0):
        raise check.error("q", "to have at least one head", list(x.q.shape))
    if is_known(sizes["Hv"] == 0) or is_known(sizes["Hv"] % sizes["Hk"] != 0):
        expected = f"to be a positive multiple of Hk={sizes['Hk']}"
        raise check.error("Hv, the heads of v,", expected, sizes["Hv"])
    check_requests(check, requests)


def check_scan(
    check: Checker, x: Tokens[Tensor], state: Tensor | None, cu_seqlens: Tensor | None
) -> None:
    _check_tokens(check, x, Requests(cu_seqlens))
    if state is not None:
        check.tensor("state", state, ("N", "Hv", "K", "V"), FLOATS)


def check_pool(check: Checker, pool: Tensor) -> None:
    check.tensor("pool", pool, ("P", "Hv", "K", "V"), FLOATS)
    check.writable("pool", pool, by_rows=False)
    strides = pool.stride()
    if is_known(strides[2] != 1) and is_known(strides[3] != 1):
        expected = "with a stride of 1 in one of its last two dimensions"
        raise check.error("pool", expected, f"strides {strides}")


def check_step(check: Checker, pool: Tensor, x: Tokens[Tensor], requests: Requests[Tensor]) -> None:
    _check_tokens(check, x, requests)
    check_pool(check, pool)


def check_conv(
    check: Checker, x: Tensor, parameters: Filter[Tensor], requests: Requests[Tensor]
) -> None:
    check.tensor("x", x, "BTC", FLOATS)
    check.tensor("weight", parameters.weight, ("C", "width"), FLOATS)
    check.within("width, the last size of weight,", check.sizes["width"], MIN_WIDTH, MAX_WIDTH)
    if parameters.bias is not None:
        check.tensor("bias", parameters.bias, "C", FLOATS)
    check_requests(check, requests)


def check_conv_pool(check: Checker, pool: Tensor) -> None:
    """After `check_conv`."""
    check.sizes["width - 1"] = check.sizes["width"] - 1
    check.tensor("pool", pool, ("P", "width - 1", "C"), FLOATS)
    check.writable("pool", pool, by_rows=False)
