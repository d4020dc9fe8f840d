"""The cases for paged attention, with bfloat16 queries and shuffled pages."""

import collections
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ...attention.ops import paged_attention
from ...runtime.backend import reference_ops
from ...runtime.dtypes import E4M3
from ...runtime.sizes import ceil_div
from .case import Case, Workload, cold_sets, normal, relative_error
from .timing import COLD_BYTES, Call

PEER = "FlashInfer 0.7.8"
BASELINES = ("SDPA", "SDPA as rows")
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")
_MAX_DECODED_TOKENS = 32  # of a request
_MIN_DECODES = 24


def in_a_long_graph(calls: list[Call]) -> list[Call]:
    """Calls that follow each other directly may slow each other, which a short graph would hide."""
    return calls * ceil_div(_MIN_DECODES, len(calls))


def _sdpa(
    heads: tuple[int, int], sizes: tuple[int, int], seen: list[int], queries: int, latent: bool
) -> dict[str, list[Call]]:
    """On contiguous bfloat16 keys, with no mask, as one call for each distinct length.

    Neither form wins everywhere. With `enable_gqa`, a short batch's keys are split among the SMs.
    With a GQA group's heads passed as the rows of one head, each key is read once.
    """
    (Hq, Hkv), (D, Dv) = heads, sizes

    def make() -> tuple[torch.Tensor, ...]:
        tensors: list[torch.Tensor] = []
        for length, B in collections.Counter(seen).items():
            k = normal(B, Hkv, length, D)
            v = k[..., :Dv] if latent else normal(B, Hkv, length, Dv)
            tensors += normal(B, Hq, queries, D), k, v
        return tuple(tensors)

    def attend(query_heads: int, *tensors: torch.Tensor) -> None:
        for first in range(0, len(tensors), 3):
            q, k, v = tensors[first : first + 3]
            q = q.view(len(q), query_heads, -1, D)
            F.scaled_dot_product_attention(q, k, v, enable_gqa=query_heads != Hkv)

    # At a latent head's size, `enable_gqa` would copy the keys for each query head.
    forms = {"SDPA as rows": Hkv} if latent else {"SDPA": Hq, "SDPA as rows": Hkv}
    sets = cold_sets(make)
    return {name: [partial(attend, count, *x) for x in sets] for name, count in forms.items()}


def decode(
    heads: tuple[int, int],
    lengths: list[int],
    queries: int = 1,
    page_size: int = 16,
    fp8: bool = False,
    latent: bool = False,
    widen_table: int = 1,
    **options: Any,
) -> Workload:
    (Hq, Hkv), (D, Dv), B = heads, (576, 512) if latent else (128, 128), len(lengths)
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    needs, width = ceil_div(seq_lens, page_size), ceil_div(max(lengths), page_size) * widen_table
    pages, used = int(needs.sum()), torch.arange(width, device="cuda") < needs[:, None]
    if queries > 1:
        offsets = torch.arange(B + 1, dtype=torch.int32, device="cuda") * queries
        options |= dict(cu_seqlens_q=offsets, max_seqlen_q=queries)

    def make() -> tuple[Any, ...]:
        k, v = (normal(pages, page_size, Hkv, D).to(E4M3 if fp8 else torch.bfloat16) for _ in "kv")
        table = seq_lens.new_zeros(B, width)
        table[used] = torch.randperm(pages, device="cuda").int()
        return normal(B * queries, Hq, D), k, k[..., :Dv] if latent else v, table, seq_lens

    seen = [min(n, options.get("window_left", n) + queries) for n in lengths]
    keys = sum(seen)
    least_bytes = keys * Hkv * (D if latent else D + Dv) * (1 if fp8 else 2)
    least_bytes += B * queries * Hq * (D + Dv) * 2
    sets = [make() for _ in range(max(3, ceil_div(COLD_BYTES, least_bytes)))]

    def errors() -> dict[str, float]:
        got = paged_attention(*sets[0], **options)
        q, k, v, *indices = sets[0]
        caches = (k, v) if fp8 else (k.double(), v.double())
        with reference_ops():
            expected = paged_attention(q.double(), *caches, *indices, **options)
        return dict(zip(("out", "lse"), map(relative_error, got, expected), strict=True))

    calls: list[Call] = [partial(paged_attention, *inputs, **options) for inputs in sets]
    pairs = keys * queries - B * queries * (queries - 1) // 2
    operations = (torch.bfloat16, 2 * pairs * Hq * (D + Dv))
    tolerance = 2e-3 if fp8 else 4e-3
    baselines = _sdpa(heads, (D, Dv), seen, queries, latent)
    if queries <= _MAX_DECODED_TOKENS:
        calls = in_a_long_graph(calls)
        baselines = {name: in_a_long_graph(others) for name, others in baselines.items()}
    return Workload(
        calls, errors, tolerance, least_bytes, baselines, only_reads=True, operations=operations
    )


def _case(peer_us: float | None, heads: tuple[int, int], lengths: list[int], **more: Any) -> Case:
    return Case(partial(decode, heads, lengths, **more), peer_us, in_mean=heads[0] < 128)


SKEWED = [65536] + [512] * 63
CASES = {
    "32/8 B1 L2048": _case(10.0, (32, 8), [2048]),
    "32/8 B1 L32768": _case(53.6, (32, 8), [32768]),
    "32/8 B16 L4096": _case(95.7, (32, 8), [4096] * 16),
    "32/8 B64 L4096": _case(348.7, (32, 8), [4096] * 64),
    "32/8 B256 L1024": _case(353.7, (32, 8), [1024] * 256),
    "32/8 B64 ragged": _case(214.9, (32, 8), [1, 129, 1025, 8192] * 16),
    "32/8 B64 skewed": _case(144.4, (32, 8), SKEWED),
    "8/1 B64 L8192": _case(96.3, (8, 1), [8192] * 64),
    "16/16 B64 L8192 window": _case(181.1, (16, 16), [8192] * 64, window_left=1023),
    "32/8 B32 L4096 q4": _case(179.6, (32, 8), [4096] * 32, queries=4),
    "32/8 B64 L4096 fp8": _case(221.9, (32, 8), [4096] * 64, fp8=True),
    "16/1 B64 L4096 latent": _case(108.9, (16, 1), [4096] * 64, latent=True, page_size=64),
    "128/1 B64 L4096 latent": _case(131.1, (128, 1), [4096] * 64, latent=True, page_size=64),
    # What options cost, against the cases of the same names above.
    "32/8 B1 L2048 wide table": _case(None, (32, 8), [2048], widen_table=32),
    "32/8 B64 L4096 wide table": _case(None, (32, 8), [4096] * 64, widen_table=32),
    "32/8 B64 L4096 page 1": _case(None, (32, 8), [4096] * 64, page_size=1),
    "8/1 B64 L8192 page 1": _case(None, (8, 1), [8192] * 64, page_size=1),
    "32/8 B1 L2048 invariant": _case(None, (32, 8), [2048], batch_invariant=True),
    "32/8 B64 L4096 invariant": _case(None, (32, 8), [4096] * 64, batch_invariant=True),
    "32/8 B64 skewed invariant": _case(None, (32, 8), SKEWED, batch_invariant=True),
    "32/8 B32 L4096 q17": _case(None, (32, 8), [4096] * 32, queries=17),
}
