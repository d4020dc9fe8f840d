"""The arguments of the attention ops, and what makes them valid."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.checks import E4M3, FLOATS, HALVES, INDICES, Checker

MAX_KEY_SIZE, MAX_VALUE_SIZE = 576, 512
MAX_COUNT = 2**30  # keys of a request, pages, entries in a row of the page table, tokens


class Call(NamedTuple):
    """The arguments of `paged_attention`."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    seq_lens: Tensor
    page_indptr: Tensor | None
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int
    scale: float | None
    causal: bool
    window_left: int
    softcap: float
    sinks: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    batch_invariant: bool

    def score_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def query_offsets(self) -> Tensor:
        if self.cu_seqlens_q is None:
            return torch.arange(len(self.q) + 1, device=self.q.device)
        return self.cu_seqlens_q.long()

    def flat_table(self) -> tuple[Tensor, Tensor]:
        """The page table as one row, and where each request starts in it."""
        if self.page_indptr is not None:
            return self.page_table, self.page_indptr.long()
        B, width = self.page_table.shape
        return self.page_table.flatten(), torch.arange(B + 1, device=self.q.device) * width

    def first_keys(self) -> Tensor:
        """The first key that any query of each request sees."""
        first = self.seq_lens.long() - self.query_offsets().diff() - self.window_left
        return first.clamp(min=0) * (self.window_left >= 0)


def is_latent(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether `v_cache` is `k_cache[..., :Dv]`."""
    strides = zip(k_cache.shape, k_cache.stride(), v_cache.stride(), strict=True)
    same_rows = all(size == 1 or a == b for size, a, b in strides)
    narrower = v_cache.shape[-1] <= k_cache.shape[-1]
    return k_cache.data_ptr() == v_cache.data_ptr() and same_rows and narrower


def _value_types(x: Tensor) -> tuple[torch.dtype, ...]:
    return HALVES if checks.uses_kernels(x) else FLOATS


def _check_caches(check: Checker, k_cache: Tensor, v_cache: Tensor, dtype: torch.dtype) -> None:
    check.tensor("k_cache", k_cache, ["pages", "page_size", "Hkv", "D"], [dtype, E4M3])
    check.tensor("v_cache", v_cache, ["pages", "page_size", "Hkv", "Dv"], [k_cache.dtype])
    check.within("pages", check.sizes["pages"], 0, MAX_COUNT)
    check.within("page_size", check.sizes["page_size"], 1, MAX_COUNT)
    check.within("Hkv", check.sizes["Hkv"], 1, 2**16)
    for name, cache, most in (
        ("k_cache", k_cache, MAX_KEY_SIZE),
        ("v_cache", v_cache, MAX_VALUE_SIZE),
    ):
        if cache.shape[-1] % 8 or not 8 <= cache.shape[-1] <= most:
            expected = f"with a head size that is a multiple of 8, up to {most}"
            raise ValueError(check.error(name, expected, cache.shape[-1]))
        check.aligned(name, cache, 8)


def _check_scales(check: Checker, k_scale: Tensor | None, v_scale: Tensor | None, dim: str) -> None:
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if scale is not None:
            check.tensor(name, scale, None, [torch.float32])
            due = (check.sizes[dim], check.sizes["Hkv"])
            pairs = zip(reversed(scale.shape), reversed(due), strict=False)
            if scale.dim() > 2 or any(got != size and got != 1 for got, size in pairs):
                expected = f"to broadcast to [{dim}={due[0]}, Hkv={due[1]}]"
                raise ValueError(check.error(name, expected, list(scale.shape)))


def check_attention(op: str, x: Call) -> Checker:
    check = Checker(op, x.q.device)
    check.tensor("q", x.q, ["tokens", "Hq", "D"], _value_types(x.q))
    _check_caches(check, x.k_cache, x.v_cache, x.q.dtype)
    sizes = check.sizes
    if sizes["Hq"] % sizes["Hkv"] or sizes["Hq"] == 0:
        expected = f"with a positive multiple of Hkv={sizes['Hkv']} heads"
        raise ValueError(check.error("q", expected, sizes["Hq"]))
    check.within("tokens times Hq", sizes["tokens"] * sizes["Hq"], 0, MAX_COUNT // 4)
    if x.cu_seqlens_q is None:
        sizes["B"] = sizes["tokens"]
    check.tensor("seq_lens", x.seq_lens, "B", INDICES)
    check.within("B", sizes["B"], 0, MAX_COUNT)
    sizes["B + 1"] = sizes["B"] + 1
    dims = ["B", "max_pages"] if x.page_indptr is None else ["entries"]
    check.tensor("page_table", x.page_table, dims, INDICES)
    check.within("the last size of page_table", x.page_table.shape[-1], 0, MAX_COUNT)
    for name, offsets in (("page_indptr", x.page_indptr), ("cu_seqlens_q", x.cu_seqlens_q)):
        if offsets is not None:
            check.tensor(name, offsets, ["B + 1"], INDICES)
    if x.sinks is not None:
        check.tensor("sinks", x.sinks, ["Hq"], FLOATS)
    _check_scales(check, x.k_scale, x.v_scale, "B")
    check.within("max_seqlen_q", x.max_seqlen_q, 0, MAX_COUNT)
    if x.window_left < -1 or (x.window_left >= 0 and not x.causal):
        expected = "to be -1, or at least 0 with causal=True"
        raise ValueError(check.error("window_left", expected, x.window_left))
    if not 0 <= x.softcap < math.inf:
        raise ValueError(check.error("softcap", "to be finite and at least 0", x.softcap))
    if x.scale is not None and not -math.inf < x.scale < math.inf:
        raise ValueError(check.error("scale", "to be finite", x.scale))
    return check


def check_attention_out(out: Tensor, lse: Tensor, x: Call) -> None:
    check = check_attention("paged_attention_out", x)
    check.tensor("out", out, ["tokens", "Hq", "Dv"], [x.q.dtype])
    check.tensor("lse", lse, ["tokens", "Hq"], [torch.float32])
    check.writable("out", out)
    check.writable("lse", lse[..., None])


def check_attention_values(op: str, x: Call) -> None:
    """Raises for a bad index value that a query would use. This reads the tensors."""
    check, (pages, page_size) = Checker(op, x.q.device), x.k_cache.shape[:2]
    offsets, (table, starts), lengths = x.query_offsets(), x.flat_table(), x.seq_lens.long()
    if x.cu_seqlens_q is not None:
        check.offsets("cu_seqlens_q", offsets, "tokens", len(x.q))
        many = offsets.diff(prepend=offsets[:1]) > x.max_seqlen_q
        check.entries("cu_seqlens_q", offsets, many, f"to rise by max_seqlen_q={x.max_seqlen_q}")
    live = (offsets.diff() > 0) & (lengths != 0)
    bad = torch.zeros_like(starts, dtype=torch.bool)
    bad[:-1] |= live & (starts[:-1] < 0)
    bad[1:] |= live & ((starts.diff() < 0) | (starts[1:] > len(table)))
    check.entries("page_indptr", starts, bad, f"to rise from 0 to at most {len(table)}")
    bad = live & ((lengths < 0) | (lengths > (starts.diff() * page_size).clamp(max=MAX_COUNT)))
    check.entries("seq_lens", lengths, bad, "from 0 to what the request's pages hold")

    first, end = (starts[:-1] + n for n in (x.first_keys() // page_size, -(-lengths // page_size)))
    read = checks.covered(first[live], end[live], len(table))
    bad = (read & ((table < 0) | (table >= pages))).view(x.page_table.shape)
    check.entries("page_table", x.page_table, bad, f"from 0 to {pages - 1}")


def check_append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    check = Checker("append_kv", k.device)
    check.tensor("k", k, ["tokens", "Hkv", "D"], _value_types(k))
    _check_caches(check, k_cache, v_cache, k.dtype)
    check.tensor("v", v, ["tokens", "Hkv", "Dv"], [k.dtype])
    check.tensor("slots", slots, ["tokens"], INDICES)
    check.within("tokens times Hkv", check.sizes["tokens"] * check.sizes["Hkv"], 0, MAX_COUNT)
    _check_scales(check, k_scale, v_scale, "tokens")
    check.writable("k_cache", k_cache)
    check.writable("v_cache", v_cache)


def check_slots(slots: Tensor, capacity: int) -> None:
    check = Checker("append_kv", slots.device)
    check.entries("slots", slots, slots >= capacity, f"below {capacity}")


def check_merge(outs: Tensor, lses: Tensor) -> None:
    check = Checker("merge_attention", outs.device)
    check.tensor("outs", outs, ["parts", "tokens", "Hq", "Dv"], FLOATS)
    check.tensor("lses", lses, ["parts", "tokens", "Hq"], [torch.float32])
    check.within("Dv", check.sizes["Dv"], 1, MAX_VALUE_SIZE)
    check.within("tokens times Hq", check.sizes["tokens"] * check.sizes["Hq"], 0, MAX_COUNT // 4)
