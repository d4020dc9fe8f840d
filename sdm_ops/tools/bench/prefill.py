"""The cases for prefill: causal, in bfloat16, from shuffled pages of 16."""

import collections
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ...attention.ops import paged_attention
from ...runtime.backend import reference_ops, running_on
from ...runtime.device import card_of
from ...runtime.dtypes import E4M3
from ...runtime.launch import GpuExecutor
from ...runtime.sizes import ceil_div
from .case import Case, Workload, cold_sets, normal, relative_error
from .timing import Call

PEER = None
BASELINES = ("cuDNN", "flash", "SDPA", "FlexAttention", "our two calls")
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")

_PAGE_SIZE = 16
_Sets = list[tuple[Tensor, ...]]  # of inputs


class Prompts(NamedTuple):
    heads: tuple[int, int]
    queries: list[int]
    lengths: list[int]
    sizes: tuple[int, int] = (128, 128)
    window_left: int = -1
    fp8: bool = False


def _make_inputs(x: Prompts) -> tuple[Tensor, ...]:
    (Hq, Hkv), needs = x.heads, [ceil_div(length, _PAGE_SIZE) for length in x.lengths]
    k, v = (normal(sum(needs), _PAGE_SIZE, Hkv, size) for size in x.sizes)
    pages = torch.randperm(sum(needs), dtype=torch.int32).split(needs)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(k.device)
    caches = (k.to(E4M3), v.to(E4M3)) if x.fp8 else (k, v)
    offsets = table.new_tensor([0, *itertools.accumulate(x.queries)])
    q = normal(sum(x.queries), Hq, x.sizes[0])
    return q, *caches, table, table.new_tensor(x.lengths), offsets


def _attend(x: Prompts, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, table, lengths, offsets = inputs
    options: dict[str, Any] = dict(cu_seqlens_q=offsets, max_seqlen_q=max(x.queries))
    return paged_attention(q, k, v, table, lengths, window_left=x.window_left, **options)


def _contiguous_sets(x: Prompts) -> _Sets:
    """q, k and v for each distinct shape of request, one after another."""
    (Hq, Hkv), (D, Dv) = x.heads, x.sizes
    shapes = collections.Counter(zip(x.queries, x.lengths, strict=True))
    return cold_sets(
        lambda: tuple(
            normal(B, *shape)
            for (Q, L), B in shapes.items()
            for shape in ((Hq, Q, D), (Hkv, L, D), (Hkv, L, Dv))
        )
    )


def _sdpa(backend: SDPBackend, x: Prompts, sets: _Sets) -> list[Call]:
    """With no mask where there are more keys than queries."""

    def attend(*tensors: Tensor) -> None:
        for first in range(0, len(tensors), 3):
            q, k, v = tensors[first : first + 3]
            is_causal = q.shape[2] == k.shape[2]
            with sdpa_kernel(backend):
                F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    return [partial(attend, *tensors) for tensors in _contiguous_sets(x)]


def _default_sdpa(x: Prompts, sets: _Sets) -> list[Call]:
    """For heads that only its memory-efficient back end takes, which needs the keys expanded."""
    wide = _contiguous_sets(x._replace(heads=(x.heads[0], x.heads[0])))
    return [partial(F.scaled_dot_product_attention, q, k, v, is_causal=True) for q, k, v in wide]


def _flex(x: Prompts, sets: _Sets) -> list[Call]:
    def is_seen(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= query - x.window_left)

    mask = create_block_mask(is_seen, None, None, x.queries[0], x.lengths[0])
    flex: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return [partial(flex, *tensors, block_mask=mask) for tensors in _contiguous_sets(x)]


def _two_calls(x: Prompts, sets: _Sets) -> list[Call]:
    """The first request is the prompt, and the others decode."""

    def attend(*inputs: Tensor) -> None:
        (q, k, v, table, lengths, offsets), count = inputs, x.queries[0]
        _attend(x, q[:count], k, v, table[:1], lengths[:1], offsets[:2])
        paged_attention(q[count:], k, v, table[1:], lengths[1:])

    return [partial(attend, *inputs) for inputs in sets]


_BASELINES: dict[str, Callable[[Prompts, _Sets], list[Call]]] = {
    "cuDNN": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "SDPA": _default_sdpa,
    "FlexAttention": _flex,
    "our two calls": _two_calls,
}


def _on_portable_kernels(call: Callable[..., Any]) -> Callable[..., Any]:
    """As planned for a card with this one's SMs and shared memory, but without its own kernels."""
    index = torch.cuda.current_device()
    executor = GpuExecutor(index, card_of(index)._replace(capability=89))

    def run(*arguments: Any) -> Any:
        with running_on(lambda _: executor):
            return call(*arguments)

    return run


def prefill(x: Prompts, baselines: Sequence[str] = ("cuDNN",), portable: bool = False) -> Workload:
    sets = cold_sets(partial(_make_inputs, x))
    attend = _on_portable_kernels(partial(_attend, x)) if portable else partial(_attend, x)

    def errors() -> dict[str, float]:
        got = attend(*sets[0])
        wide = (t.double() if t.dtype == torch.bfloat16 else t for t in sets[0])
        with reference_ops():
            expected = _attend(x, *wide)
        return dict(zip(("out", "lse"), map(relative_error, got, expected), strict=True))

    most_seen = x.window_left + 1 or max(x.lengths)
    pairs = sum(
        int(torch.arange(L - Q + 1, L + 1).clamp(max=most_seen).sum())
        for Q, L in zip(x.queries, x.lengths, strict=True)
    )
    return Workload(
        calls=[partial(attend, *inputs) for inputs in sets],
        errors=errors,
        tolerance=4e-3,
        least_bytes=sum(tensor.nbytes for tensor in sets[0]),
        baselines={name: _BASELINES[name](x, sets) for name in baselines},
        only_reads=True,
        operations=(torch.bfloat16, 2 * pairs * x.heads[0] * sum(x.sizes)),
    )


def _case(
    heads: tuple[int, int], B: int, Q: int, L: int, baseline: str = "cuDNN", **more: Any
) -> Case:
    return Case(partial(prefill, Prompts(heads, [Q] * B, [L] * B, **more), [baseline]))


def _portable_case(B: int, Q: int, L: int, D: int = 128) -> Case:
    """On the Triton kernel that other cards get."""
    prompts = Prompts((32, 8), [Q] * B, [L] * B, (D, D))
    return Case(partial(prefill, prompts, ["flash"], portable=True))


_MIXED = Prompts((32, 8), [2048] + [1] * 63, [2048] + [4096] * 63)
_RAGGED = [4096, 1500, 700, 129] * 2
CASES = {
    "32/8 B1 Q8192 L8192 D128": _case((32, 8), 1, 8192, 8192),
    "32/8 B8 Q1024 L1024 D128": _case((32, 8), 8, 1024, 1024),
    "32/8 B1 Q512 L16384 D128": _case((32, 8), 1, 512, 16384),
    "32/8 B1 Q8192 L8192 D64": _case((32, 8), 1, 8192, 8192, sizes=(64, 64)),
    "16/8 B1 Q8192 L8192 D256": _case((16, 8), 1, 8192, 8192, sizes=(256, 256)),
    "8/2 B1 Q4096 L4096 D512": _case((8, 2), 1, 4096, 4096, "SDPA", sizes=(512, 512)),
    "32/32 B1 Q8192 L8192 D192 Dv128": _case((32, 32), 1, 8192, 8192, sizes=(192, 128)),
    "28/4 B1 Q4096 L4096 D128": _case((28, 4), 1, 4096, 4096),
    "32/8 B32 Q512 L512 D128": _case((32, 8), 32, 512, 512),
    "32/8 B64 Q128 L128 D128": _case((32, 8), 64, 128, 128),
    "32/8 B8 ragged D128": Case(partial(prefill, Prompts((32, 8), _RAGGED, _RAGGED))),
    "32/8 B1 Q8192 L8192 D128 fp8": _case((32, 8), 1, 8192, 8192, fp8=True),
    "16/16 B1 Q8192 L8192 D128 window": _case(
        (16, 16), 1, 8192, 8192, "FlexAttention", window_left=1023
    ),
    "mixed": Case(partial(prefill, _MIXED, ["our two calls"])),
    "portable B1 Q8192 L8192 D128": _portable_case(1, 8192, 8192),
    "portable B8 Q1024 L1024 D128": _portable_case(8, 1024, 1024),
    "portable B1 Q512 L16384 D128": _portable_case(1, 512, 16384),
    "portable B1 Q8192 L8192 D64": _portable_case(1, 8192, 8192, D=64),
}
