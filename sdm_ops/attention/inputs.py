"""The arguments of the attention ops, and what makes them valid."""

import math
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import Checker, is_known
from ..runtime.dtypes import E4M3, FLOATS, HALVES, INDICES
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorLike
from ..runtime.value_checks import check_entries, check_offsets, covered

MAX_KEY_SIZE = 576
MAX_VALUE_SIZE = 512
MAX_KV_HEADS = 2**16
MAX_COUNT = 2**30  # keys of a request, pages, entries in a row of the page table, tokens
MAX_ROWS = 2**28  # tokens times query heads


class Attention(NamedTuple, Generic[TensorLike]):
    """The arguments of `paged_attention`."""

    q: TensorLike
    k_cache: TensorLike
    v_cache: TensorLike
    page_table: TensorLike
    seq_lens: TensorLike
    page_indptr: TensorLike | None = None
    cu_seqlens_q: TensorLike | None = None
    max_seqlen_q: int = 1
    scale: float | None = None
    causal: bool = True
    window_left: int = -1
    softcap: float = 0.0
    sinks: TensorLike | None = None
    k_scale: TensorLike | None = None
    v_scale: TensorLike | None = None
    batch_invariant: bool = False

    def score_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale


class Chosen(NamedTuple, Generic[TensorLike]):
    """The arguments of `topk_attention`."""

    q: TensorLike
    k_cache: TensorLike
    v_cache: TensorLike
    slots: TensorLike
    scale: float | None
    sinks: TensorLike | None
    k_scale: TensorLike | None
    v_scale: TensorLike | None


class Append(NamedTuple, Generic[TensorLike]):
    """The arguments of `append_kv`, besides the caches."""

    k: TensorLike
    v: TensorLike
    slots: TensorLike
    k_scale: TensorLike | None
    v_scale: TensorLike | None


class Rotary(NamedTuple, Generic[TensorLike]):
    """What `append_kv_rotary` has besides."""

    q: TensorLike
    cos: TensorLike
    sin: TensorLike


def query_offsets(x: Attention[Tensor]) -> Tensor:
    if x.cu_seqlens_q is None:
        return torch.arange(len(x.q) + 1, device=x.q.device)
    return x.cu_seqlens_q.long()


def flat_table(x: Attention[Tensor]) -> tuple[Tensor, Tensor]:
    """The page table as one row, and where each request starts in it."""
    if x.page_indptr is not None:
        return x.page_table, x.page_indptr.long()
    B, width = x.page_table.shape
    return x.page_table.flatten(), torch.arange(B + 1, device=x.q.device) * width


def first_keys(x: Attention[Tensor]) -> Tensor:
    """The first key that any query of each request sees."""
    first = x.seq_lens.long() - query_offsets(x).diff() - x.window_left
    return first.clamp(min=0) * (x.window_left >= 0)


def is_latent(k_cache: TensorLike, v_cache: TensorLike) -> bool:
    """Whether `v_cache` is `k_cache[..., :Dv]`, as in MLA."""
    if k_cache.data_ptr() != v_cache.data_ptr() or v_cache.shape[-1] > k_cache.shape[-1]:
        return False
    strides = zip(k_cache.shape, k_cache.stride(), v_cache.stride(), strict=True)
    return all(size == 1 or of_k == of_v for size, of_k, of_v in strides)


def _value_types(check: Checker) -> tuple[torch.dtype, ...]:
    return HALVES if check.uses_kernels else FLOATS


def check_head_size(check: Checker, name: str, size: int, most: int) -> None:
    if is_known((size % 8 != 0) | (size < 8) | (size > most)):
        raise check.error(name, f"with a head size that is a multiple of 8, up to {most}", size)


def _check_rows(check: Checker, name: str, cache: Tensor, most: int) -> None:
    check_head_size(check, name, cache.shape[-1], most)
    check.aligned(name, cache, 8)


def _check_cache_sizes(check: Checker) -> None:
    check.within("pages", check.sizes["pages"], 0, MAX_COUNT)
    check.within("page_size", check.sizes["page_size"], 1, MAX_COUNT)
    check.within("Hkv", check.sizes["Hkv"], 1, MAX_KV_HEADS)


def _check_caches(check: Checker, k_cache: Tensor, v_cache: Tensor, dtype: torch.dtype) -> None:
    check.tensor("k_cache", k_cache, ("pages", "page_size", "Hkv", "D"), (dtype, E4M3))
    check.tensor("v_cache", v_cache, ("pages", "page_size", "Hkv", "Dv"), (k_cache.dtype,))
    _check_cache_sizes(check)
    _check_rows(check, "k_cache", k_cache, MAX_KEY_SIZE)
    _check_rows(check, "v_cache", v_cache, MAX_VALUE_SIZE)


def _check_scale(check: Checker, name: str, scale: Tensor | None, dim: str) -> None:
    if scale is None:
        return
    check.tensor(name, scale, None, (torch.float32,))
    full = (check.sizes[dim], check.sizes["Hkv"])
    pairs = zip(reversed(scale.shape), reversed(full), strict=False)
    if scale.dim() > 2 or any(is_known((got != size) & (got != 1)) for got, size in pairs):
        expected = f"to broadcast to [{dim}={full[0]}, Hkv={full[1]}]"
        raise check.error(name, expected, list(scale.shape))


def _check_requests(check: Checker, x: Attention[Tensor]) -> None:
    sizes = check.sizes
    if x.cu_seqlens_q is None:
        sizes["B"] = sizes["tokens"]
    check.tensor("seq_lens", x.seq_lens, "B", INDICES)
    check.within("B", sizes["B"], 0, MAX_COUNT)
    sizes["B + 1"] = sizes["B"] + 1
    table_dims = ("B", "max_pages") if x.page_indptr is None else ("entries",)
    check.tensor("page_table", x.page_table, table_dims, INDICES)
    check.within("the last size of page_table", x.page_table.shape[-1], 0, MAX_COUNT)
    if x.page_indptr is not None:
        check.tensor("page_indptr", x.page_indptr, ("B + 1",), INDICES)
    if x.cu_seqlens_q is not None:
        check.tensor("cu_seqlens_q", x.cu_seqlens_q, ("B + 1",), INDICES)


def check_softmax(
    check: Checker, scale: float | None, causal: bool, window_left: int, softcap: float,
    sinks: Tensor | None,
) -> None:  # fmt: skip
    """After the tensors that give Hq and Hkv."""
    Hq, Hkv = check.sizes["Hq"], check.sizes["Hkv"]
    if is_known((Hq % Hkv != 0) | (Hq == 0)):
        raise check.error("q", f"with a positive multiple of Hkv={Hkv} heads", Hq)
    if sinks is not None:
        check.tensor("sinks", sinks, ("Hq",), FLOATS)
    if is_known(window_left < -1) or (not causal and is_known(window_left >= 0)):
        raise check.error("window_left", "to be -1, or at least 0 with causal=True", window_left)
    if not 0 <= softcap < math.inf:
        raise check.error("softcap", "to be finite and at least 0", softcap)
    if scale is not None and not -math.inf < scale < math.inf:
        raise check.error("scale", "to be finite", scale)


def _check_operands(check: Checker, q: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    check.tensor("q", q, ("tokens", "Hq", "D"), _value_types(check))
    _check_caches(check, k_cache, v_cache, q.dtype)
    check.within("tokens times Hq", check.sizes["tokens"] * check.sizes["Hq"], 0, MAX_ROWS)


def check_attention(check: Checker, x: Attention[Tensor]) -> None:
    _check_operands(check, x.q, x.k_cache, x.v_cache)
    check_softmax(check, x.scale, x.causal, x.window_left, x.softcap, x.sinks)
    _check_requests(check, x)
    _check_scale(check, "k_scale", x.k_scale, "B")
    _check_scale(check, "v_scale", x.v_scale, "B")
    check.within("max_seqlen_q", x.max_seqlen_q, 0, MAX_COUNT)


def check_chosen(check: Checker, x: Chosen[Tensor]) -> None:
    _check_operands(check, x.q, x.k_cache, x.v_cache)
    check_softmax(check, x.scale, False, -1, 0.0, x.sinks)
    check.tensor("slots", x.slots, ("tokens", "n"), INDICES)
    check.within("n", check.sizes["n"], 0, MAX_COUNT)
    _check_scale(check, "k_scale", x.k_scale, "tokens")
    _check_scale(check, "v_scale", x.v_scale, "tokens")


def check_results(check: Checker, out: Tensor, lse: Tensor, dtype: torch.dtype) -> None:
    check.tensor("out", out, ("tokens", "Hq", "Dv"), (dtype,))
    check.tensor("lse", lse, ("tokens", "Hq"), (torch.float32,))
    check.writable("out", out)
    check.writable("lse", lse, by_rows=False)


def check_attention_values(op: str, x: Attention[Tensor]) -> None:
    """Raises for a bad index value that a query would use."""
    pages, page_size = x.k_cache.shape[:2]
    offsets = query_offsets(x)
    if x.cu_seqlens_q is not None:
        check_offsets(op, "cu_seqlens_q", offsets, "tokens", len(x.q))
        bad = offsets.diff(prepend=offsets[:1]) > x.max_seqlen_q
        check_entries(op, "cu_seqlens_q", offsets, bad, f"to rise by max_seqlen_q={x.max_seqlen_q}")

    table, starts = flat_table(x)
    lengths = x.seq_lens.long()
    live = (offsets.diff() > 0) & (lengths != 0)
    bad = torch.zeros_like(starts, dtype=torch.bool)
    bad[:-1] |= live & (starts[:-1] < 0)
    bad[1:] |= live & ((starts.diff() < 0) | (starts[1:] > len(table)))
    check_entries(op, "page_indptr", starts, bad, f"to rise from 0 to at most {len(table)}")

    room = (starts.diff() * page_size).clamp(max=MAX_COUNT)
    bad = live & ((lengths < 0) | (lengths > room))
    check_entries(op, "seq_lens", lengths, bad, "from 0 to what the request's pages hold")

    first = starts[:-1] + first_keys(x) // page_size
    end = starts[:-1] + ceil_div(lengths, page_size)
    bad = covered(first[live], end[live], len(table)) & ((table < 0) | (table >= pages))
    bad = bad.view(x.page_table.shape)
    check_entries(op, "page_table", x.page_table, bad, f"from 0 to {pages - 1}")


def _check_new_tokens(check: Checker, x: Append[Tensor], value_dim: str) -> None:
    check.tensor("v", x.v, ("tokens", "Hkv", value_dim), (x.k.dtype,))
    check.tensor("slots", x.slots, ("tokens",), INDICES)
    check.within("tokens times Hkv", check.sizes["tokens"] * check.sizes["Hkv"], 0, MAX_COUNT)
    _check_scale(check, "k_scale", x.k_scale, "tokens")
    _check_scale(check, "v_scale", x.v_scale, "tokens")


def check_append(check: Checker, k_cache: Tensor, v_cache: Tensor, x: Append[Tensor]) -> None:
    check.tensor("k", x.k, ("tokens", "Hkv", "D"), _value_types(check))
    _check_caches(check, k_cache, v_cache, x.k.dtype)
    _check_new_tokens(check, x, "Dv")
    check.writable("k_cache", k_cache)
    check.writable("v_cache", v_cache)


def check_append_joined(check: Checker, kv_cache: Tensor, x: Append[Tensor]) -> None:
    check.tensor("k", x.k, ("tokens", "Hkv", "D"), _value_types(check))
    check.sizes["K and V"] = 2
    dims = ("pages", "page_size", "K and V", "Hkv", "D")
    check.tensor("kv_cache", kv_cache, dims, (x.k.dtype, E4M3))
    _check_cache_sizes(check)
    _check_rows(check, "kv_cache", kv_cache, MAX_VALUE_SIZE)
    _check_new_tokens(check, x, "D")
    check.writable("kv_cache", kv_cache)


def check_rotary(check: Checker, k: Tensor, x: Rotary[Tensor]) -> None:
    check.tensor("q", x.q, ("tokens", "Hq", "D"), (k.dtype,))
    check.within("Hq", check.sizes["Hq"], 0, MAX_KV_HEADS)
    check.tensor("cos", x.cos, ("tokens", "angles"), (torch.float32,))
    check.tensor("sin", x.sin, ("tokens", "angles"), (torch.float32,))
    angles = check.sizes["angles"]
    if is_known((angles % 8 != 0) | (2 * angles > check.sizes["D"])):
        raise check.error("cos", "with a multiple of 8 angles, up to D / 2", angles)


def check_slots(op: str, cache: Tensor, slots: Tensor) -> None:
    capacity = cache.shape[0] * cache.shape[1]
    check_entries(op, "slots", slots, slots >= capacity, f"below {capacity}")


def check_merge(check: Checker, outs: Tensor, lses: Tensor) -> None:
    check.tensor("outs", outs, ("parts", "tokens", "Hq", "Dv"), FLOATS)
    check.tensor("lses", lses, ("parts", "tokens", "Hq"), (torch.float32,))
    check.within("Dv", check.sizes["Dv"], 1, MAX_VALUE_SIZE)
    check.within("tokens times Hq", check.sizes["tokens"] * check.sizes["Hq"], 0, MAX_ROWS)
