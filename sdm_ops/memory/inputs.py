"""The arguments that the memory ops share, and what makes them valid."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, cast

import torch
from torch import Tensor

from ..common.requests import Requests, check_ragged, check_request_values, live_lengths, repeats
from ..runtime.checks import Checker, is_known
from ..runtime.dtypes import FLOATS, INDICES
from ..runtime.sizes import round_up
from ..runtime.spec import TensorLike
from ..runtime.value_checks import check_entries, covered

MAX_ENTRIES = 256  # writes or reads of a token, and k in top-k
MAX_SLOTS = 2**30
MAX_TOPK_SLOTS = 2**31
MAX_SCAN_TOKENS = 2**22  # in one row of the batch: row versions are numbered in 32 bits
MAX_COPIED_ROWS = 2048  # a block holds a vector of each in its registers
PROJECTION_ALIGNMENT = 32  # columns, so that no tile spans two projections

_BANK_DTYPES = {v: [t for t in FLOATS if t == v or t.itemsize > v.itemsize] for v in FLOATS}
# float16 keeps slow decay that bfloat16 rounds away. A bank's gradient would not fit its range.
POOL_DTYPES = _BANK_DTYPES | {torch.bfloat16: [*_BANK_DTYPES[torch.bfloat16], torch.float16]}


class Tokens(NamedTuple, Generic[TensorLike]):
    """What each token brings."""

    k_idx: TensorLike  # [B, T, H, W]
    k: TensorLike  # [B, T, H, W]
    v: TensorLike  # [B, T, H, D]
    beta: TensorLike  # [B, T, H]
    g: TensorLike  # [B, T, H] or [B, T, H, W]
    q_idx: TensorLike  # [B, T, H, R]
    q: TensorLike  # [B, T, H, R]

    def g_per_write(self) -> Any:
        g: Any = self.g
        return g if g.dim() == 4 else g.as_strided(self.k.shape, (*g.stride(), 0))

    def floats(self) -> tuple[TensorLike, ...]:
        return self.k, self.v, self.beta, self.g, self.q


class Writes(NamedTuple, Generic[TensorLike]):
    """The part of `Tokens` that changes a bank: what a journal keeps."""

    k_idx: TensorLike
    k: TensorLike
    v: TensorLike
    beta: TensorLike
    g: TensorLike

    def as_tokens(self) -> Tokens[TensorLike]:
        """With no reads: R is 0."""
        k_idx, k, *_ = writes = cast(Any, self)
        return Tokens._make((*writes, k_idx[..., :0], k[..., :0]))


class Gradients(NamedTuple, Generic[TensorLike]):
    """Of `memory_scan`'s inputs, each like its own."""

    bank: TensorLike
    k: TensorLike
    v: TensorLike
    beta: TensorLike
    g: TensorLike
    q: TensorLike


class Cotangents(NamedTuple, Generic[TensorLike]):
    """The gradients of `memory_scan`'s results."""

    y: TensorLike
    final: TensorLike | None


class Residuals(NamedTuple, Generic[TensorLike]):
    """All that the kernels keep for the backward. A reference keeps nothing, so T is then 0."""

    u: TensorLike  # [B, H, T, D]: each token's delta / beta, in the form that its chunks give it
    scales: TensorLike  # [B, H, T]: what long chunks have divided it by


def first_columns(widths: Sequence[int]) -> list[int]:
    """Where each of several projections starts in their joined result, and that result's width."""
    columns = [0]
    for width in widths:
        columns.append(columns[-1] + round_up(width, PROJECTION_ALIGNMENT))
    return columns


def check_topk(check: Checker, scores: Tensor, factors: Sequence[int], k: int) -> None:
    check.tensor("scores", scores, None, FLOATS)
    if not factors or is_known(min(factors) < 1):
        raise check.error("factors", "to be one or more positive sizes", list(factors))
    if scores.dim() == 0 or is_known(scores.shape[-1] != sum(factors)):
        expected = f"of shape [..., sum(factors)={sum(factors)}]"
        raise check.error("scores", expected, list(scores.shape))
    slots = math.prod(factors)
    check.within("the product of factors", slots, 1, MAX_TOPK_SLOTS)
    check.within("k", k, 1, slots if is_known(slots < MAX_ENTRIES) else MAX_ENTRIES)


def check_writes(check: Checker, x: Writes[Tensor] | Tokens[Tensor]) -> None:
    check.tensor("k_idx", x.k_idx, "BTHW", INDICES)
    check.tensor("k", x.k, "BTHW", FLOATS)
    check.tensor("v", x.v, "BTHD", FLOATS)
    check.tensor("beta", x.beta, "BTH", FLOATS)
    check.tensor("g", x.g, "BTHW" if x.g.dim() > 3 else "BTH", FLOATS)
    check.within("W, the last size of k_idx,", check.sizes["W"], 1, MAX_ENTRIES)


def check_tokens(check: Checker, x: Tokens[Tensor]) -> None:
    check_writes(check, x)
    check.tensor("q_idx", x.q_idx, "BTHR", INDICES)
    check.tensor("q", x.q, "BTHR", FLOATS)
    check.within("R, the last size of q_idx,", check.sizes["R"], 1, MAX_ENTRIES)


def _check_bank(
    check: Checker, name: str, bank: Tensor, dims: str, dtypes: Sequence[torch.dtype]
) -> None:
    check.tensor(name, bank, dims, dtypes)
    check.within(f"S, the slots of {name},", check.sizes["S"], 1, MAX_SLOTS)


def check_scan(
    check: Checker, bank: Tensor, x: Tokens[Tensor], cu_seqlens: Tensor | None, return_bank: bool
) -> None:
    check_tokens(check, x)
    dims = "BHSD" if bank.dim() > 3 and cu_seqlens is None else "HSD"
    _check_bank(check, "bank", bank, dims, _BANK_DTYPES[x.v.dtype])
    check.within("T", check.sizes["T"], 0, MAX_SCAN_TOKENS)
    if cu_seqlens is not None:
        check_ragged(check, cu_seqlens)
        if return_bank:
            raise check.error("return_bank", "to be False with cu_seqlens", True)


def check_pool(check: Checker, pool: Tensor, values: torch.dtype) -> None:
    _check_bank(check, "pool", pool, "PHSD", POOL_DTYPES[values])
    check.writable("pool", pool)


def check_reset(check: Checker, pool: Tensor, rows: Tensor, bank: Tensor) -> None:
    check.tensor("bank", bank, "HSD", FLOATS)
    check.tensor("pool", pool, "PHSD", FLOATS)
    check.tensor("rows", rows, "N", INDICES)
    check.writable("pool", pool)


def check_reset_rows(op: str, pool: Tensor, rows: Tensor) -> None:
    check_entries(op, "rows", rows, rows >= len(pool), f"below {len(pool)}")


def check_pairs(check: Checker, sources: Tensor, targets: Tensor) -> None:
    check.tensor("sources", sources, "N", INDICES)
    check.tensor("targets", targets, "N", INDICES)
    check.within("N, the number of rows,", check.sizes["N"], 0, MAX_COPIED_ROWS)


def check_copy(check: Checker, pool: Tensor, sources: Tensor, targets: Tensor) -> None:
    check.tensor("pool", pool, "PHSD", FLOATS)
    check_pairs(check, sources, targets)
    check.writable("pool", pool)


def check_copy_rows(op: str, pool: Tensor, sources: Tensor, targets: Tensor) -> None:
    live = (sources >= 0) & (targets >= 0)
    for name, rows in (("sources", sources), ("targets", targets)):
        check_entries(op, name, rows, live & (rows >= len(pool)), f"below {len(pool)}")
    check_entries(op, "targets", targets, live & repeats(targets.where(live, -1)), "to differ")


def check_values(op: str, bank: Tensor, x: Tokens[Tensor], requests: Requests[Tensor]) -> None:
    """Raises for a bad index value anywhere but in padding."""
    B, T = x.v.shape[:2]
    S = bank.shape[-2]
    check_request_values(op, bank, x.v, requests)
    starts, lengths = live_lengths(x.v, requests)
    live = covered(starts, starts + lengths, B * T).view(B, T, 1, 1)
    for name, slots in (("k_idx", x.k_idx), ("q_idx", x.q_idx)):
        check_entries(op, name, slots, live & ((slots < 0) | (slots >= S)), f"from 0 to {S - 1}")
    check_entries(op, "k_idx", x.k_idx, live & repeats(x.k_idx), "to be written once by its token")
