"""Plans listing a call's sequences and their chunks. Their lengths are known only on the device."""

from typing import NamedTuple

import torch

from ...common.requests import Requests
from ...common.sequences import RequestArguments
from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.device import Card
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec

RECORD_WORDS = 7  # of a Span and of a Chunk, in csrc/delta/span.cuh
_THREADS = 1024


class Lists(NamedTuple):
    """`Lists` of csrc/delta/span.cuh. Each has room for the most that the call could need."""

    sequences: TensorSpec
    chunks: TensorSpec
    counts: TensorSpec


def blocks_for(jobs: int, card: Card, per_sm: int) -> int:
    """A kernel's blocks share out the jobs, which may be far fewer than this bound."""
    return min(jobs, per_sm * card.sms)


def list_spans(
    plan: PlanBuilder,
    tokens: TensorSpec,
    requests: Requests[TensorSpec],
    chunk: int,
    min_length: int,
    pool_rows: int = 0,
    only_committed: bool = False,
) -> Lists:
    """Leaves out sequences of under `min_length` tokens.

    A request with drafts is listed as writing no state. With `only_committed`, the list instead
    has just those requests, without their drafts.
    """
    (B, T), given = tokens.shape[:2], RequestArguments.of(tokens, requests, pool_rows)
    sequences, chunks = B, B * ceil_div(T, chunk)
    if requests.cu_seqlens is not None:
        sequences = given.count + 1  # with the padding at the end
        if min_length:
            sequences = min(sequences, T // min_length)
        chunks = min(T // chunk + sequences, T)
    lists = Lists(
        plan.empty((sequences, RECORD_WORDS), torch.int32),
        plan.empty((chunks, RECORD_WORDS), torch.int32),
        plan.empty((2,), torch.int32),
    )
    kernel = cuda_kernel("delta/list_spans.cu", "list_spans", threads=_THREADS, **given.types())
    choice = dict(chunk=chunk, min_length=min_length, only_committed=only_committed)
    plan.launch(kernel(1, lists=lists, requests=given, **choice))
    return lists
