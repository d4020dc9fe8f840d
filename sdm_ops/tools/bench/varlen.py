"""The cases for `varlen_attention`: causal, in bfloat16, on 32,768 tokens."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ...attention.varlen.ops import varlen_attention
from .case import Case, Workload, cold_sets, normal, relative_error

PEER = None
BASELINES = ("cuDNN", "FlexAttention")
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")

_Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on `[B, T, heads, size]`


class Rows(NamedTuple):
    heads: tuple[int, int] = (32, 8)
    size: int = 128
    window_left: int = -1
    documents: tuple[int, ...] = ()  # their lengths, in one row. Without any, it is 4 x 8,192.

    def shape(self) -> tuple[int, int]:
        return (1, sum(self.documents)) if self.documents else (4, 8192)


def _heads_first(attend: Callable[..., Any]) -> _Attend:
    return lambda *tensors: attend(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


def _cudnn(x: Rows) -> _Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return _heads_first(attend)


def _flex(x: Rows) -> _Attend:
    """Its mask is built here, outside the time."""
    numbers = torch.repeat_interleave(torch.tensor(x.documents or [1], device="cuda")).int()

    def in_document(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (numbers[query] == numbers[key])

    def in_window(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= query - x.window_left)

    T = x.shape()[1]
    mask = create_block_mask(in_document if x.documents else in_window, None, None, T, T)
    torch.compiler.reset()
    flex: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return _heads_first(partial(flex, block_mask=mask, enable_gqa=x.heads[0] != x.heads[1]))


def _workload(x: Rows, trains: bool) -> Workload:
    (B, T), (Hq, Hkv) = x.shape(), x.heads
    heads = (Hq, Hkv, Hkv, Hq)[: 3 + trains]
    sets = cold_sets(lambda: tuple(normal(B, T, count, x.size) for count in heads))
    offsets = torch.tensor([0, *itertools.accumulate(x.documents)], dtype=torch.int32).cuda()

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cu_seqlens = offsets if x.documents else None
        return varlen_attention(q, k, v, cu_seqlens, window_left=x.window_left)[0]

    def run(attend: _Attend, *inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_(trains) for tensor in inputs[:3]]
        out = attend(*leaves)
        return out.detach(), *(torch.autograd.grad(out, leaves, inputs[3]) if trains else ())

    is_plain = not x.documents and x.window_left < 0
    name, other = ("cuDNN", _cudnn(x)) if is_plain else ("FlexAttention", _flex(x))
    calls, baseline = (
        [partial(run, attend, *inputs) for inputs in sets] for attend in (ours, other)
    )

    def errors() -> dict[str, float]:
        names = "out", "dq", "dk", "dv"
        return dict(zip(names, map(relative_error, calls[0](), baseline[0]()), strict=False))

    most_seen = x.window_left + 1 or T
    lengths = x.documents or [T] * B
    pairs = sum(int(torch.arange(1, n + 1).clamp(max=most_seen).sum()) for n in lengths)
    # The backward needs five products where the forward has two.
    operations = torch.bfloat16, 2 * pairs * Hq * x.size * (7 if trains else 2)
    least_bytes = (6 if trains else 2) * (sets[0][0].nbytes + sets[0][1].nbytes)
    return Workload(calls, errors, 1e-2, least_bytes, {name: baseline}, operations=operations)


_ROWS = {
    "causal": Rows(),
    "window": Rows(heads=(15, 15), window_left=127),
    "documents": Rows(documents=(4096, 1500, 700, 129, 1767) * 4),
    "causal D64": Rows(size=64),
    "causal D256": Rows(heads=(16, 4), size=256),
}
CASES = {
    f"{mode} {name}": Case(partial(_workload, rows, mode == "train"))
    for name, rows in _ROWS.items()
    for mode in ("forward", "train")
}
