"""Plans finding the sequence, and so the bank, that each token belongs to."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.spec import TensorSpec, dtype_or
from ..inputs import Requests, Tokens

# As in csrc/memory/sequence.cuh.
_SEQUENCE_WORDS = 4
_PADDING = -1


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


def find_sequences(
    plan: PlanBuilder,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    pool_rows: int = 0,
    drop_drafts: bool = False,
) -> Sequences:
    """`drop_drafts` makes uncommitted tokens padding."""
    B, T = x.v.shape[:2]
    offsets, commit, pad_row, rows, _ = requests
    sequences = plan.empty((B, T, _SEQUENCE_WORDS), torch.int32)
    kernel = cuda_kernel(
        "memory/find_sequences.cu",
        "find_sequences",
        threads=256,
        Row=dtype_or(rows, torch.int32),
        Offset=dtype_or(offsets, torch.int32),
        Count=dtype_or(commit, torch.int32),
    )
    launch = kernel.over_threads(
        B * T,
        sequences=sequences,
        rows=rows,
        offsets=offsets,
        commit=commit,
        count=B if offsets is None else offsets.shape[0] - 1,
        T=T,
        tokens=B * T,
        pool_rows=pool_rows,
        pad_row=pad_row,
        drop_drafts=drop_drafts,
    )
    plan.launch(launch)
    return Sequences(sequences, offsets)
