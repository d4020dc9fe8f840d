"""The arguments that the memory ops share, and what makes them valid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import FLOATS, INDICES, Checker, covered

MAX_ENTRIES = 256  # writes or reads of a token, and k in top-k
MAX_SLOTS = 2**30
MAX_SCAN_TOKENS = 2**22  # in one row of the batch: row versions are numbered in 32 bits
MAX_STEP_TOKENS = 2**30


class Tokens(NamedTuple):
    """What each token brings. All start with [B, T, H]."""

    k_idx: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    g: Tensor
    q_idx: Tensor
    q: Tensor

    def with_g_per_write(self) -> "Tokens":
        return self if self.g.dim() == 4 else self._replace(g=self.g[..., None].expand_as(self.k))

    def floats(self) -> tuple[Tensor, ...]:
        return self.k, self.v, self.beta, self.g, self.q


class Requests(NamedTuple):
    """How tokens divide into sequences, and which bank each starts from."""

    cu_seqlens: Tensor | None = None
    commit: Tensor | None = None
    pad_row: int = -1
    rows: Tensor | None = None


def check_topk(scores: Tensor, factors: Sequence[int], k: int) -> None:
    check = Checker("product_key_topk", scores.device)
    check.tensor("scores", scores, None, FLOATS)
    if not factors or any(size < 1 for size in factors):
        raise ValueError(check.error("factors", "to be one or more positive sizes", list(factors)))
    if scores.dim() == 0 or scores.shape[-1] != sum(factors):
        expected = f"of shape [..., sum(factors)={sum(factors)}]"
        raise ValueError(check.error("scores", expected, list(scores.shape)))
    check.within("the product of factors", math.prod(factors), 1, 2**31)
    check.within("k", k, 1, min(MAX_ENTRIES, math.prod(factors)))


def _check_tokens(
    check: Checker, name: str, bank: Tensor, dims: str, x: Tokens, cu_seqlens: Tensor | None
) -> None:
    check.tensor("k_idx", x.k_idx, "BTHW", INDICES)
    check.tensor("k", x.k, "BTHW", FLOATS)
    check.tensor("v", x.v, "BTHD", FLOATS)
    check.tensor("beta", x.beta, "BTH", FLOATS)
    check.tensor("g", x.g, "BTHW" if x.g.dim() > 3 else "BTH", FLOATS)
    check.tensor("q_idx", x.q_idx, "BTHR", INDICES)
    check.tensor("q", x.q, "BTHR", FLOATS)
    as_wide = [t for t in FLOATS if t == x.v.dtype or t.itemsize > x.v.dtype.itemsize]
    check.tensor(name, bank, dims, as_wide)
    check.within("W, the last size of k_idx,", check.sizes["W"], 1, MAX_ENTRIES)
    check.within("R, the last size of q_idx,", check.sizes["R"], 1, MAX_ENTRIES)
    check.within(f"S, the slots of {name},", check.sizes["S"], 1, MAX_SLOTS)
    if cu_seqlens is not None:
        check.tensor("cu_seqlens", cu_seqlens, ["N + 1"], INDICES)
        if cu_seqlens.shape[0] == 0:
            raise ValueError(check.error("cu_seqlens", "to hold at least one offset", "none"))
        if check.sizes["B"] != 1:
            raise ValueError(check.error("B", "to be 1 with cu_seqlens", check.sizes["B"]))


def check_scan(bank: Tensor, x: Tokens, cu_seqlens: Tensor | None, return_bank: bool) -> None:
    check = Checker("memory_scan", bank.device)
    dims = "BHSD" if bank.dim() > 3 and cu_seqlens is None else "HSD"
    _check_tokens(check, "bank", bank, dims, x, cu_seqlens)
    check.within("T", check.sizes["T"], 0, MAX_SCAN_TOKENS)
    if cu_seqlens is not None and return_bank:
        raise ValueError(check.error("return_bank", "to be False with cu_seqlens", True))


def check_step(pool: Tensor, x: Tokens, requests: Requests) -> None:
    check = Checker("memory_step", pool.device)
    _check_tokens(check, "pool", pool, "PHSD", x, requests.cu_seqlens)
    check.writable("pool", pool)
    check.within("T", check.sizes["T"], 0, MAX_STEP_TOKENS)
    ragged = requests.cu_seqlens is not None
    check.sizes["N"] = check.sizes["N + 1"] - 1 if ragged else check.sizes["B"]
    for name, per_request in (("rows", requests.rows), ("commit", requests.commit)):
        if per_request is not None:
            check.tensor(name, per_request, "N", INDICES)


def check_reset(pool: Tensor, rows: Tensor, bank: Tensor) -> None:
    check = Checker("reset_rows", pool.device)
    check.tensor("bank", bank, "HSD", FLOATS)
    check.tensor("pool", pool, "PHSD", FLOATS)
    check.tensor("rows", rows, "N", INDICES)
    check.writable("pool", pool)


def live_lengths(x: Tokens, requests: Requests) -> tuple[Tensor, Tensor]:
    """Each sequence's first token among all B * T, and its length: 0 if it is padding."""
    B, T = x.v.shape[:2]
    offsets = requests.cu_seqlens
    offsets = torch.arange(B + 1, device=x.v.device) * T if offsets is None else offsets.long()
    lengths = offsets.diff()
    if requests.rows is not None:
        lengths = lengths * ((requests.rows >= 0) & (requests.rows != requests.pad_row))
    return offsets[:-1], lengths


def _repeats(values: Tensor) -> Tensor:
    """Marks each value that stands earlier along the last dimension too."""
    ordered, at = values.sort(stable=True)
    again = ordered.diff(prepend=ordered[..., :1] - 1) == 0
    return again.scatter(-1, at, again)


def check_values(op: str, bank: Tensor, x: Tokens, requests: Requests) -> None:
    """Raises for a bad index value anywhere but in padding. This reads the tensors."""
    check, (B, T), S = Checker(op, bank.device), x.v.shape[:2], bank.shape[-2]
    if requests.cu_seqlens is not None:
        check.offsets("cu_seqlens", requests.cu_seqlens, "T", T)
    starts, lengths = live_lengths(x, requests)
    if (rows := requests.rows) is not None:
        owned = (rows >= 0) & (rows != requests.pad_row)
        live = lengths > 0
        check.entries("rows", rows, owned & (rows >= len(bank)), f"below {len(bank)}")
        check.entries(
            "rows", rows, live & _repeats(rows.where(live, -1)), "to be its request's own"
        )
        if (commit := requests.commit) is not None:
            bad = owned & ((commit < 0) | (commit > lengths))
            check.entries("commit", commit, bad, "from 0 to the request's length")

    live = covered(starts, starts + lengths, B * T).view(B, T, 1, 1)
    for name, slots in (("k_idx", x.k_idx), ("q_idx", x.q_idx)):
        check.entries(name, slots, live & ((slots < 0) | (slots >= S)), f"from 0 to {S - 1}")
    check.entries("k_idx", x.k_idx, live & _repeats(x.k_idx), "to be written once by its token")
