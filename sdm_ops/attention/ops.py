"""The attention ops. docs/attention.md is their reference."""

from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.library import op
from . import inputs, launch, reference
from .inputs import Call


def _attend(name: str, out: Tensor, lse: Tensor, x: Call) -> None:
    if checks.checks_values(out):
        inputs.check_attention_values(name, x)
    if out.numel():
        (launch if checks.uses_kernels(out) else reference).attention(out, lse, x)


def _attention_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = Call(*arguments)
    inputs.check_attention("paged_attention", x)
    rows = x.q.shape[:2]
    return x.q.new_empty(*rows, x.v_cache.shape[-1]), x.q.new_empty(rows, dtype=torch.float32)


@op(_attention_outputs)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    page_indptr: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int = 1,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention of `q [tokens, Hq, D]` over a paged cache. Returns `(out, lse)`; no gradient.

    The caches are `[pages, page_size, Hkv, D or Dv]`. `page_table` is `[B, max_pages]`, or flat
    with `page_indptr`. `seq_lens` counts each request's keys, its queries' own included. Each
    request has one query token, or up to `max_seqlen_q` by `cu_seqlens_q`.
    """
    x = Call(**locals())
    out, lse = _attention_outputs(*x)
    _attend("paged_attention", out, lse, x)
    return out, lse


@op(lambda out, lse, *x: inputs.check_attention_out(out, lse, Call(*x)), mutates=["out", "lse"])
def paged_attention_out(
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    page_indptr: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int = 1,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> None:
    """`paged_attention`, writing into `out [tokens, Hq, Dv]` and `lse [tokens, Hq]`."""
    x = Call._make(map(locals().get, Call._fields))
    inputs.check_attention_out(out, lse, x)
    _attend("paged_attention_out", out, lse, x)


@op(inputs.check_append, mutates=["k_cache", "v_cache"])
def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores `k / k_scale` and `v / v_scale` at `slots = page * page_size + offset`.

    `k` and `v` are `[tokens, Hkv, D or Dv]`. Negative slots are skipped.
    """
    arguments = (k_cache, v_cache, k, v, slots, k_scale, v_scale)
    inputs.check_append(*arguments)
    if checks.checks_values(k_cache):
        inputs.check_slots(slots, k_cache.shape[0] * k_cache.shape[1])
    (launch if checks.uses_kernels(k_cache) else reference).append(*arguments)


def _merge_outputs(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    inputs.check_merge(outs, lses)
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


@op(_merge_outputs)
def merge_attention(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merges attention over disjoint sets of keys into `(out, lse)` over all of them.

    `outs` is `[parts, tokens, Hq, Dv]` and `lses` is `[parts, tokens, Hq]`.
    """
    out, lse = _merge_outputs(outs, lses)
    (launch if checks.uses_kernels(outs) else reference).merge(out, lse, outs, lses)
    return out, lse
