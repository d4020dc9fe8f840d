"""How a recurrent op's tokens divide into documents or requests, and what makes that valid."""

from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.checks import Checker, is_known
from ..runtime.dtypes import INDICES
from ..runtime.spec import TensorLike
from ..runtime.value_checks import check_entries, check_offsets

MAX_STEP_TOKENS = 2**30


class Requests(NamedTuple, Generic[TensorLike]):
    """How tokens divide into sequences, and which state each starts from."""

    cu_seqlens: TensorLike | None = None
    commit: TensorLike | None = None
    pad_row: int = -1
    rows: TensorLike | None = None
    max_seqlen: int | None = None


def check_ragged(check: Checker, cu_seqlens: Tensor) -> None:
    check.tensor("cu_seqlens", cu_seqlens, ("N + 1",), INDICES)
    if is_known(cu_seqlens.shape[0] == 0):
        raise check.error("cu_seqlens", "to hold at least one offset", "none")
    if is_known(check.sizes["B"] != 1):
        raise check.error("B", "to be 1 with cu_seqlens", check.sizes["B"])


def check_requests(check: Checker, requests: Requests[Tensor]) -> None:
    """After the tokens, which give B and T. It names the number of sequences N."""
    check.within("T", check.sizes["T"], 0, MAX_STEP_TOKENS)
    if requests.cu_seqlens is None:
        check.sizes["N"] = check.sizes["B"]
    else:
        check_ragged(check, requests.cu_seqlens)
        check.sizes["N"] = check.sizes["N + 1"] - 1
    for name, per_request in (("rows", requests.rows), ("commit", requests.commit)):
        if per_request is not None:
            check.tensor(name, per_request, "N", INDICES)
    if requests.max_seqlen is not None:
        check.within("max_seqlen", requests.max_seqlen, 0, MAX_STEP_TOKENS)


def live_lengths(tokens: Tensor, requests: Requests[Tensor]) -> tuple[Tensor, Tensor]:
    """Each sequence's first token among all B * T, and its length: 0 if it is padding."""
    B, T = tokens.shape[:2]
    offsets = requests.cu_seqlens
    offsets = torch.arange(B + 1, device=tokens.device) * T if offsets is None else offsets.long()
    lengths = offsets.diff()
    if requests.rows is not None:
        lengths = lengths * ((requests.rows >= 0) & (requests.rows != requests.pad_row))
    return offsets[:-1], lengths


def repeats(values: Tensor) -> Tensor:
    """Marks each value that stands earlier along the last dimension too."""
    ordered, order = values.sort(stable=True)
    again = ordered.diff(prepend=ordered[..., :1] - 1) == 0
    return again.scatter(-1, order, again)


def _check_rows(
    op: str, pool: Tensor, rows: Tensor, requests: Requests[Tensor], lengths: Tensor
) -> None:
    owned = (rows >= 0) & (rows != requests.pad_row)
    check_entries(op, "rows", rows, owned & (rows >= len(pool)), f"below {len(pool)}")
    live = writing = lengths > 0
    if (commit := requests.commit) is not None:
        bad = owned & ((commit < 0) | (commit > lengths))
        check_entries(op, "commit", commit, bad, "from 0 to the request's length")
        writing = live & (commit > 0)
    shared = live & repeats(rows.where(live, -1)) & torch.isin(rows, rows[writing])
    check_entries(op, "rows", rows, shared, "to be its request's own, unless none of them commits")


def check_request_values(
    op: str, pool: Tensor | None, tokens: Tensor, requests: Requests[Tensor]
) -> None:
    """Raises for a bad offset, row or count. `tokens` is any tensor `[B, T, ...]` of the call."""
    if requests.cu_seqlens is not None:
        check_offsets(op, "cu_seqlens", requests.cu_seqlens, "T", tokens.shape[1])
    _, lengths = live_lengths(tokens, requests)
    if pool is not None and requests.rows is not None:
        _check_rows(op, pool, requests.rows, requests, lengths)
    if requests.cu_seqlens is not None and requests.max_seqlen is not None:
        too_long = F.pad(lengths > requests.max_seqlen, (1, 0))
        expected = f"to rise by at most max_seqlen={requests.max_seqlen}"
        check_entries(op, "cu_seqlens", requests.cu_seqlens, too_long, expected)
