"""Plans the tables that the sweeps read. csrc/memory/short_chunks/chunk.cuh declares them."""

from typing import NamedTuple

import torch

from ....common.sequences import Sequences
from ....runtime.builder import PlanBuilder
from ....runtime.sizes import ceil_div
from ....runtime.spec import TensorSpec, dtype_or
from ...inputs import Tokens
from ..tiles import input_types
from .chunking import Chunking, choose_chunking

_MAX_STEPS_FOR_TWO_BLOCKS = 4096  # of a chunk, if two blocks are to share an SM's registers


class Shape(NamedTuple):
    """As in chunk.cuh."""

    B: int
    T: int
    H: int
    S: int
    D: int
    row_length: int
    first_token: int


class Tables(NamedTuple):
    """As in chunk.cuh."""

    tokens: TensorSpec
    terms: TensorSpec
    steps: TensorSpec
    runs: TensorSpec
    pairs: TensorSpec


class _Inputs(NamedTuple):
    """As in entries.cuh."""

    k_idx: TensorSpec
    k: TensorSpec
    beta: TensorSpec
    g: TensorSpec
    q_idx: TensorSpec
    q: TensorSpec
    W: int
    R: int


class Prepared(NamedTuple):
    """Some tokens, with all that depends on neither the bank nor the values."""

    chunking: Chunking
    shape: Shape
    sequences: Sequences
    tables: Tables


def _empty_tables(plan: PlanBuilder, chunking: Chunking, shape: Shape) -> Tables:
    def per_token(words: int, dtype: torch.dtype = torch.int32) -> TensorSpec:
        return plan.empty((shape.H, shape.B, shape.T, words), dtype)

    return Tables(
        tokens=per_token(4),
        terms=per_token(2 * chunking.terms),
        steps=per_token(2 * chunking.steps),
        runs=per_token(2 * chunking.steps),
        pairs=per_token(chunking.C, torch.float32),
    )


def prepare(
    plan: PlanBuilder,
    x: Tokens[TensorSpec],
    sequences: Sequences,
    S: int,
    *,
    backward: bool = False,
    first_token: int = 0,
    places: TensorSpec | None = None,
) -> Prepared:
    """`x` and `sequences` may be a window of their rows, which begins at `first_token`.

    With the `places` of a compact pool, the tables name those instead of slots.
    """
    B, T, H, D = x.v.shape
    chunking = choose_chunking(plan.card, x, S)
    assert chunking is not None
    chunking = chunking._replace(backward=backward)
    shape = Shape(B, T, H, S, D, sequences.row_length, first_token)
    tables = _empty_tables(plan, chunking, shape)

    C, offsets = chunking.C, sequences.offsets
    threads = 512 if C * chunking.steps <= _MAX_STEPS_FOR_TWO_BLOCKS else min(1024, 32 * C)
    kernel = chunking.kernel(
        "prepare",
        "prepare_chunks",
        threads=threads,
        PREPARE_THREADS=threads,
        Offset=dtype_or(offsets, torch.int32),
        COMPACT=places is not None,
        **input_types(x),
    )
    ragged_starts = 0 if offsets is None else sequences.total
    W, R = x.k.shape[-1], x.q.shape[-1]
    launch = kernel(
        (B * ceil_div(T, C) + ragged_starts) * H,
        8 * ceil_div(S, 32),
        shape=shape,
        sequences=sequences.of_tokens,
        offsets=offsets,
        x=_Inputs(x.k_idx, x.k, x.beta, x.g_per_write(), x.q_idx, x.q, W, R),
        all_tables=tables,
        places=places,
    )
    plan.launch(launch)
    return Prepared(chunking, shape, sequences, tables)
