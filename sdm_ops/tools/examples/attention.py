"""Attention's examples."""

from typing import Any

import torch

from ...runtime.dtypes import E4M3
from ...runtime.sizes import ceil_div
from .example import BF16, F16, F32, Arguments, Draw, example


def _caches(
    draw: Draw, dtype: torch.dtype, shape: tuple[int, ...], Dv: int, latent: bool
) -> Arguments:
    k_cache = draw.normal(dtype, *shape)
    if latent:
        if shape[-1] < Dv:
            raise ValueError(f"expected Dv of at most D={shape[-1]} in a latent cache, got {Dv}")
        return {"k_cache": k_cache, "v_cache": k_cache[..., :Dv]}
    # Every meta tensor starts at address 0, where V would be taken for a view of K.
    v_cache = draw.normal(dtype, shape[0] + 1, *shape[1:-1], Dv)[1:]
    return {"k_cache": k_cache, "v_cache": v_cache if v_cache.is_meta else v_cache.clone()}


@example(
    dict(B=1, fp8=True),
    dict(B=1, D=512),
    dict(B=1, queries=512, fp8=True),
    dict(B=1, Hq=128, Hkv=1, D=576, Dv=512, latent=True),
    dict(B=1, Hq=16, Hkv=1, D=576, Dv=512),
    dict(B=1, batch_invariant=True, length=4096),
    other_sizes=[
        dict(B=1, queries=512, D=64, fp8=True),
        dict(B=1, queries=512, D=192, Dv=128),
        dict(B=1, queries=512, D=256, length=4096),
        dict(B=1, queries=512, D=512, length=512),
        dict(B=1, queries=512, batch_invariant=True),
        dict(B=1, queries=512, D=256, batch_invariant=True),
    ],
)
def paged_attention(
    draw: Draw, B: int = 64, queries: int = 1, Hq: int = 32, Hkv: int = 8, D: int = 128,
    Dv: int | None = None, page_size: int = 16, latent: bool = False, fp8: bool = False,
    batch_invariant: bool = False, dtype: torch.dtype = BF16, *, length: int = 1,
) -> Arguments:  # fmt: skip
    width = ceil_div(length, page_size)
    pages = B * width + 1
    arguments = {
        "q": draw.normal(dtype, B * queries, Hq, D),
        **_caches(draw, E4M3 if fp8 else dtype, (pages, page_size, Hkv, D), Dv or D, latent),
        "page_table": draw.distinct(pages, B * width).view(B, width).clone(),
        "seq_lens": draw.steps(B, length),
    }
    if queries > 1:
        arguments |= {"cu_seqlens_q": draw.steps(B + 1, 0, queries), "max_seqlen_q": queries}
    return arguments | ({"batch_invariant": True} if batch_invariant else {})


@example(dict(B=1, queries=17, dtype=F16))
def paged_attention_out(draw: Draw, **options: Any) -> Arguments:
    arguments = paged_attention(draw, **options)
    q, Dv = arguments["q"], arguments["v_cache"].shape[-1]
    return {
        "out": q.new_zeros(*q.shape[:2], Dv),
        "lse": q.new_zeros(q.shape[:2], dtype=F32),
    } | arguments


paged_attention_out.__wrapped__ = paged_attention  # type: ignore[attr-defined]  # for its options


@example(dict(tokens=1, Hq=16))
def topk_attention(
    draw: Draw, tokens: int = 64, n: int = 2048, Hq: int = 128, Hkv: int = 1, D: int = 576,
    Dv: int = 512, latent: bool = True, dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    pages = ceil_div(2 * n, 16)
    caches = _caches(draw, dtype, (pages, 16, Hkv, D), Dv, latent)
    slots = draw.distinct(16 * pages, tokens, n)
    return {"q": draw.normal(dtype, tokens, Hq, D), **caches, "slots": slots}


@example(
    {},
    dict(T=1024),
    differentiable=["q", "k", "v", "sinks"],
    other_sizes=[
        dict(T=2**17, D=256, softcap=30.0, dtype=F16),
        dict(D=512, T=64),
        dict(D=512, T=64, dtype=F32),
    ],
)
def varlen_attention(
    draw: Draw, B: int = 1, T: int = 8192, Hq: int = 32, Hkv: int = 8, D: int = 128,
    Dv: int | None = None, window_left: int = -1, softcap: float = 0.0, dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    return {
        "q": draw.normal(dtype, B, T, Hq, D),
        "k": draw.normal(dtype, B, T, Hkv, D),
        "v": draw.normal(dtype, B, T, Hkv, Dv or D),
        "window_left": window_left,
        "softcap": softcap,
        "sinks": draw.normal(F32, Hq),
    }


@example(dict(fp8=True))
def append_kv(
    draw: Draw, tokens: int = 64, Hkv: int = 8, D: int = 128, fp8: bool = False,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    pages = tokens // 2 + 1
    return {
        **_caches(draw, E4M3 if fp8 else dtype, (pages, 16, Hkv, D), D, latent=False),
        "k": draw.normal(dtype, tokens, Hkv, D),
        "v": draw.normal(dtype, tokens, Hkv, D),
        "slots": draw.distinct(pages * 16, tokens),
    }


@example()
def append_kv_rotary(
    draw: Draw, tokens: int = 64, Hq: int = 32, Hkv: int = 8, D: int = 128, angles: int = 64
) -> Arguments:
    turns = {name: draw.uniform(F32, tokens, angles) for name in ("cos", "sin")}
    return append_kv(draw, tokens, Hkv, D) | {"q": draw.normal(BF16, tokens, Hq, D), **turns}


@example()
def append_kv_joined(draw: Draw, **options: Any) -> Arguments:
    arguments = append_kv(draw, **options)
    pages, page_size, Hkv, D = (cache := arguments.pop("k_cache")).shape
    del arguments["v_cache"]
    return {"kv_cache": draw.normal(cache.dtype, pages, page_size, 2, Hkv, D)} | arguments


append_kv_joined.__wrapped__ = append_kv  # type: ignore[attr-defined]  # for its options


@example()
def merge_attention(
    draw: Draw, parts: int = 2, tokens: int = 64, Hq: int = 32, Dv: int = 128,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    outs = draw.normal(dtype, parts, tokens, Hq, Dv)
    return {"outs": outs, "lses": draw.normal(F32, parts, tokens, Hq)}
