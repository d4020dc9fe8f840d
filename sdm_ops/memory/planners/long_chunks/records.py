"""What the stages pass on. csrc/memory/long_chunks/chunk.cuh declares the C++ records.

Every table starts with `[streams, N]`, and the comments give the rest. `E` is a token's entries.
"""

import enum
from typing import Any, NamedTuple

import torch

from ....runtime.builder import PlanBuilder
from ....runtime.cuda_kernel import CudaKernel, cuda_kernel
from ....runtime.spec import TensorSpec

TASK_ENTRIES = 64
_MIN_HOT_CHUNK = 1024  # in a shorter one, no run is long enough to be worth a launch
_WRITES_PER_HOT_ROW = 128  # so that there is room for every run that is longer

# Each C++ record's size in 32-bit words. A test holds these to the source.
RECORD_WORDS = {
    "int": 1,
    "TokenInfo": 5,
    "EntryWeight": 2,
    "SortedEntry": 2,
    "Write": 2,
    "EarlierWrites": 4,
    "Update": 4,
    "GatherTerm": 2,
    "BackwardEntry": 4,
    "RunExtent": 4,
    "HotRuns": 9,
}


class Sweep(enum.Enum):
    """What will be done with the prepared chunks."""

    IN_PLACE = enum.auto()  # the bank is updated
    READ_ONLY = enum.auto()  # updated rows go to a table, with one version of each
    BACKWARD = enum.auto()  # the same, with every version


class ChunkShape(NamedTuple):
    """As in chunk.cuh."""

    H: int
    T: int
    S: int
    D: int
    C: int  # tokens in a chunk
    N: int  # chunks in a stream


class Chunking:
    """How some tokens are cut into chunks. A stream is one head of one row of the batch."""

    def __init__(
        self, shape: ChunkShape, B: int, writes: int, reads: int, operand: torch.dtype
    ) -> None:
        self.shape = shape
        self.B = B
        self.streams = B * shape.H
        self.chunks = self.streams * shape.N
        self.writes = writes  # of a token, padded
        self.reads = reads
        self.entries = shape.C * (writes + reads)  # of a chunk
        self.tasks = self.entries // TASK_ENTRIES
        self.groups = self.entries // 32
        self.operand = operand
        self.has_hot_runs = shape.C >= _MIN_HOT_CHUNK
        self.hot_rows = min(shape.C, shape.C * writes // _WRITES_PER_HOT_ROW)

    def kernel(self, file: str, name: str | None = None, /, **options: Any) -> CudaKernel:
        """The kernel of csrc/memory/long_chunks/`file`.cu, by default with that file's name."""
        return cuda_kernel(
            f"memory/long_chunks/{file}.cu",
            name or file.rpartition("/")[2],
            WRITES=self.writes,
            READS=self.reads,
            TASK_ENTRIES=TASK_ENTRIES,
            **options,
        )

    def table(self, plan: PlanBuilder, record: str, count: int) -> TensorSpec:
        """`count` uninitialised records for each chunk."""
        return plan.empty((self.streams, self.shape.N, count, RECORD_WORDS[record]), torch.int32)

    def empty(self, plan: PlanBuilder, dtype: torch.dtype, *sizes: int) -> TensorSpec:
        return plan.empty((self.streams, self.shape.N, *sizes), dtype)

    def per_token(self, plan: PlanBuilder) -> TensorSpec:
        """An uninitialised float for each token."""
        return plan.empty((self.streams, self.shape.N, self.shape.C), torch.float32)

    def zeros(self, plan: PlanBuilder, dtype: torch.dtype, *sizes: int) -> TensorSpec:
        return plan.zeros((self.streams, self.shape.N, *sizes), dtype)

    def by_token(self, x: TensorSpec) -> TensorSpec:
        """Views `[streams, T, width]` as `[B, T, H, width]`."""
        return x.unflatten(0, (self.B, self.shape.H)).permute(0, 2, 1, 3)


class PackedEntries(NamedTuple):
    """The tokens' writes and reads, in their own order, without padding or bad values."""

    tokens: TensorSpec  # [C] TokenInfo
    slots: TensorSpec  # [C * E] int
    weights: TensorSpec  # [C * E] EntryWeight
    bounds: TensorSpec  # [2, C] float, at a sequence's first token: the factors of a bound on B


class SortedEntries(NamedTuple):
    """The same in order of slot."""

    entries: TensorSpec  # [C * E] SortedEntry
    positions: TensorSpec  # [C * E] int: where each packed entry went
    task_starts: TensorSpec  # [tasks + 1] int


class Runs(NamedTuple):
    """What follows from scanning each slot's entries in order."""

    writes: TensorSpec  # [C * E] Write
    earlier_writes: TensorSpec  # [C * E] EarlierWrites
    updates: TensorSpec  # [C * E] Update
    update_counts: TensorSpec  # [tasks] int
    hot_runs: TensorSpec | None  # HotRuns, unless chunks are short
    latest_versions: TensorSpec | None  # [S] int, where the bank must not change
    versions_per_chunk: int  # 0 where each takes the place of the last
    # Only for the backward.
    backward_entries: TensorSpec | None  # [C * E] BackwardEntry
    extents: TensorSpec | None  # [C * E] RunExtent
    hot_entry_groups: TensorSpec | None  # the table of hot_groups.cuh
    long_runs: TensorSpec | None  # that of pair_gradients.cuh


class PairMatrices(NamedTuple):
    """How a chunk's tokens depend on each other, and on its starting bank."""

    X: TensorSpec  # [C, C] operand: (I + A)^-1
    B: TensorSpec  # [C, C] operand, or empty if there are no reads
    x_overflows: TensorSpec  # [C] float: NaN for a row of X that did not fit, and 0 otherwise
    b_scales: TensorSpec  # [C] float
    terms: TensorSpec  # [C * E] GatherTerm, or for the backward those of the writes alone
    terms_cancel: TensorSpec | None  # one int32 in all, for the backward: see pair_matrices.cu


class Prepared(NamedTuple):
    """All of the chunked form that depends on neither the bank nor the values."""

    sweep: Sweep
    chunking: Chunking
    tokens: TensorSpec  # [C] TokenInfo
    sorted: SortedEntries
    runs: Runs
    matrices: PairMatrices
    hot_weights: TensorSpec | None  # [hot_rows, C] operand, if there are `runs.hot_runs`


class Scaled(NamedTuple):
    """An operand of the dense products. csrc/memory/long_chunks/scaling.cuh explains its scales."""

    values: TensorSpec  # [streams, N, C, width], divided by their scale
    scales: TensorSpec  # [streams, N, C]


class TokenOperands(NamedTuple):
    """What the backward's dense products and sweeps read of each token."""

    u: Scaled
    hot_sums: TensorSpec | None  # [streams, N - 1, hot_rows, D]: what each hot run adds to its slot
    dv_dy: TensorSpec  # [2, streams, N, C, D]: the gradients at the writes, and at the reads
    dy_scales: TensorSpec  # [streams, N, C]


class RowDots(NamedTuple):
    """The backward's dot products with rows of the bank, summed over the slabs."""

    at_start: (
        TensorSpec  # [C * E, 2]: a sorted entry's starting row, with its -dv or dy and with dM
    )
    at_end: TensorSpec  # [C, writes]: a write's u, with its row's gradient at the chunk's end
