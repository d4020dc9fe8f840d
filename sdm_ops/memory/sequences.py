"""Plans finding the sequence, and so the bank, that each token belongs to."""

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.spec import TensorSpec, dtype_or
from .inputs import Requests, Tokens

_SEQUENCE_WORDS = 4  # struct Sequence, in csrc/memory/sequence.cuh


def find_sequences(
    plan: PlanBuilder,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    pool_rows: int = 0,
    drop_drafts: bool = False,
) -> TensorSpec:
    """A `Sequence` for each of `[B, T]` tokens. `drop_drafts` makes uncommitted ones padding."""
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
    return sequences
