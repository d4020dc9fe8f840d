"""How the sweeps divide their work among blocks."""

from typing import Any, NamedTuple

import torch

from ....common.sequences import Sequences
from ....runtime.builder import PlanBuilder
from ....runtime.cuda_kernel import Setting, cuda_kernel
from ....runtime.device import Card
from ....runtime.sizes import ceil_div
from ....runtime.spec import MAX_ALIGNMENT, TensorSpec, dtype_or
from .prepare import Prepared

# As in csrc/memory/short_chunks/slab.cuh.
_THREADS = 512
_PIECES = 8


class _Workers(NamedTuple):
    """As in sweep.cuh."""

    sequences: TensorSpec
    offsets: TensorSpec | None
    tokens_each: int


def piece_columns(card: Card, streams: int, D: int) -> int:
    """Wide slabs take fewer instructions, but narrow ones give more blocks."""
    wide_blocks = streams * ceil_div(D, 8 * _PIECES)
    return 8 if D > 4 * _PIECES and 2 * wide_blocks > card.sms else 4


class Sweep(NamedTuple):
    """A block for each worker, head and slab. A worker takes some sequences, one after another."""

    prepared: Prepared
    piece_columns: int
    workers: int
    tokens_each: int = 0
    request_offsets: TensorSpec | None = None  # gives each worker one request of a ragged batch

    @classmethod
    def for_serving(cls, card: Card, prepared: Prepared, pool: TensorSpec) -> "Sweep":
        """A worker for each request."""
        (B, T, H, _, D, *_), sequences = prepared.shape, prepared.sequences
        columns = min(piece_columns(card, B * H, D), MAX_ALIGNMENT // pool.itemsize)
        return cls(prepared, columns, sequences.total, T, sequences.offsets)

    @classmethod
    def for_training(cls, card: Card, prepared: Prepared, is_rare: bool) -> "Sweep":
        """Each worker needs scratch as large as a bank, so they only just fill the card.

        That scratch is allocated even if a sweep is skipped, so a rare one has a single worker.
        """
        (B, T, H, _, D, *_), sequences = prepared.shape, prepared.sequences
        most_workers = 1 if is_rare else sequences.total
        columns = piece_columns(card, most_workers * H, D)
        blocks_each = H * ceil_div(D, columns * _PIECES)
        workers = max(1, min(most_workers, card.sms // blocks_each))
        if sequences.offsets is not None:
            return cls(prepared, columns, workers, ceil_div(T, workers))
        rows_each = ceil_div(B, workers)
        return cls(prepared, columns, ceil_div(B, rows_each), rows_each * T)

    @property
    def slab_columns(self) -> int:
        return self.piece_columns * _PIECES

    @property
    def slabs(self) -> int:
        return ceil_div(self.prepared.shape.D, self.slab_columns)

    @property
    def blocks(self) -> int:
        return self.workers * self.prepared.shape.H * self.slabs

    def scratch_rows(self, plan: PlanBuilder) -> TensorSpec:
        """The copies of every block's `ScratchState`: three bytes for each value."""
        pairs, pair_words = ceil_div(self.prepared.shape.S, 2), 2 * 3 * self.slab_columns // 4
        return plan.empty((self.blocks, pairs, pair_words), torch.int32)

    def launch(
        self,
        plan: PlanBuilder,
        file: str,
        name: str,
        macros: dict[str, Setting],
        /,
        **arguments: Any,
    ) -> None:
        """With a `scratch` among the arguments, the kernel also gets a bit for each slot."""
        chunking, shape, sequences, tables = self.prepared
        # Narrow slabs are bound by their instructions, and gain nothing by keeping in step.
        paired = plan.card.is_hopper and self.slabs % 2 == 0 and self.piece_columns == 8
        kernel = chunking.kernel(
            file,
            name,
            threads=_THREADS,
            cluster=2 if paired else 1,
            PAIRED_SLABS=paired,
            PIECE_COLUMNS=self.piece_columns,
            WALK_STAGES=chunking.walk_stages,
            Offset=dtype_or(self.request_offsets, torch.int32),
            **macros,
        )
        launch = kernel(
            self.blocks,
            4 * ceil_div(shape.S, 32) if "scratch" in arguments else 0,
            shape=shape,
            workers=_Workers(sequences.of_tokens, self.request_offsets, self.tokens_each),
            tables=tables,
            **arguments,
        )
        plan.launch(launch)


def plan_fill_unowned(plan: PlanBuilder, out: TensorSpec, sequences: Sequences) -> None:
    """Fills the rows of `out [B, T, H, n]` whose tokens have no bank, which no sweep takes."""
    B, T, H, D = out.shape
    kernel = cuda_kernel("memory/short_chunks/fill_unowned.cu", "fill_unowned", Value=out.dtype)
    launch = kernel.over_warps(B * T, sequences=sequences.of_tokens, out=out, B=B, T=T, H=H, D=D)
    plan.launch(launch)
