"""Plans finding the sequence, and so the state, that each token belongs to."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.spec import TensorSpec, dtype_or
from .requests import Requests

# As in csrc/common/sequence.cuh.
_SEQUENCE_WORDS = 4
_PADDING = -1

MAX_DECODE_TOKENS = 16
_LIKELY_DRAFT_TOKENS = 8  # for each request
_MAX_LIKELY_DRAFT_BATCH = 1024


def _padding_unless(out: Tensor, wanted: Tensor, of_tokens: Tensor) -> None:
    out.copy_(of_tokens).masked_fill_(wanted == 0, _PADDING)


class Sequences(NamedTuple):
    """How a call's tokens divide into documents or requests."""

    of_tokens: TensorSpec  # [B, T] Sequence
    offsets: TensorSpec | None  # `cu_seqlens`, if the batch is ragged

    @property
    def total(self) -> int:
        return self.of_tokens.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    @property
    def row_length(self) -> int:
        """Of the whole table, of which `of_tokens` may be a window."""
        return self.of_tokens.strides[0] // _SEQUENCE_WORDS

    def only_if(self, plan: PlanBuilder, wanted: TensorSpec) -> "Sequences":
        """These, or only padding where the one int32 in `wanted` is 0."""
        of_tokens = plan.empty(self.of_tokens.shape, torch.int32)
        plan.call(_padding_unless, of_tokens, wanted, self.of_tokens)
        return self._replace(of_tokens=of_tokens)


def are_short(T: int, requests: Requests[TensorSpec]) -> bool:
    """A ragged batch's lengths are on the device, so this may guess. Either path is right."""
    if requests.cu_seqlens is None:
        return T <= MAX_DECODE_TOKENS
    count = requests.cu_seqlens.shape[0] - 1
    longest = T - (count - 1)  # unless some are empty
    if requests.max_seqlen is not None:
        return min(longest, requests.max_seqlen) <= MAX_DECODE_TOKENS
    most_for_drafts = min(_LIKELY_DRAFT_TOKENS * count, _MAX_LIKELY_DRAFT_BATCH)
    return longest <= MAX_DECODE_TOKENS or (requests.commit is not None and most_for_drafts >= T)


class RequestArguments(NamedTuple):
    """`Requests` of csrc/common/requests.cuh."""

    rows: TensorSpec | None
    offsets: TensorSpec | None
    commit: TensorSpec | None
    count: int  # type: ignore[assignment]
    T: int
    pool_rows: int
    pad_row: int

    @classmethod
    def of(
        cls, tokens: TensorSpec, requests: Requests[TensorSpec], pool_rows: int
    ) -> "RequestArguments":
        """`tokens` is any tensor `[B, T, ...]` of the call."""
        (B, T), (offsets, commit, pad_row, rows, _) = tokens.shape[:2], requests
        count = B if offsets is None else offsets.shape[0] - 1
        return cls(rows, offsets, commit, count, T, pool_rows, pad_row)

    def types(self) -> dict[str, torch.dtype]:
        """For the Config of a kernel that takes them."""
        given = dict(Row=self.rows, Offset=self.offsets, Count=self.commit)
        return {name: dtype_or(x, torch.int32) for name, x in given.items()}


def find_sequences(
    plan: PlanBuilder,
    tokens: TensorSpec,
    requests: Requests[TensorSpec],
    pool_rows: int = 0,
    drop_drafts: bool = False,
) -> Sequences:
    """`drop_drafts` makes uncommitted tokens padding."""
    (B, T), given = tokens.shape[:2], RequestArguments.of(tokens, requests, pool_rows)
    sequences = plan.empty((B, T, _SEQUENCE_WORDS), torch.int32)
    kernel = cuda_kernel("common/find_sequences.cu", "find_sequences", threads=256, **given.types())
    launch = kernel.over_threads(
        B * T, sequences=sequences, requests=given, tokens=B * T, drop_drafts=drop_drafts
    )
    plan.launch(launch)
    return Sequences(sequences, given.offsets)
