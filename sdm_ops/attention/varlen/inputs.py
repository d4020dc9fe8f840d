"""The arguments of `varlen_attention`, and what makes them valid."""

from typing import Generic, NamedTuple

from torch import Tensor

from ...common.requests import check_ragged
from ...runtime.checks import Checker
from ...runtime.dtypes import FLOATS
from ...runtime.spec import TensorLike
from ..inputs import MAX_KV_HEADS, MAX_ROWS, MAX_VALUE_SIZE, check_head_size, check_softmax


class SelfAttention(NamedTuple, Generic[TensorLike]):
    q: TensorLike
    k: TensorLike
    v: TensorLike
    cu_seqlens: TensorLike | None
    scale: float | None
    causal: bool
    window_left: int
    softcap: float
    sinks: TensorLike | None

    def score_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale


class Gradients(NamedTuple, Generic[TensorLike]):
    q: TensorLike
    k: TensorLike
    v: TensorLike
    sinks: TensorLike | None = None


def check_self_attention(check: Checker, x: SelfAttention[Tensor]) -> None:
    check.tensor("q", x.q, ("B", "T", "Hq", "D"), FLOATS)
    check.tensor("k", x.k, ("B", "T", "Hkv", "D"), (x.q.dtype,))
    check.tensor("v", x.v, ("B", "T", "Hkv", "Dv"), (x.q.dtype,))
    sizes = check.sizes
    check_head_size(check, "q", sizes["D"], MAX_VALUE_SIZE)
    check_head_size(check, "v", sizes["Dv"], MAX_VALUE_SIZE)
    check.within("Hkv", sizes["Hkv"], 1, MAX_KV_HEADS)
    check.within("B times T times Hq", sizes["B"] * sizes["T"] * sizes["Hq"], 0, MAX_ROWS)
    check_softmax(check, x.scale, x.causal, x.window_left, x.softcap, x.sinks)
    if x.cu_seqlens is not None:
        check_ragged(check, x.cu_seqlens)
