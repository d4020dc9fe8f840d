"""How long the short chunks are: as long as a block's shared memory allows."""

from typing import Any, NamedTuple

from ....runtime.cuda_kernel import CudaKernel, cuda_kernel
from ....runtime.device import Card
from ....runtime.sizes import ceil_div
from ....runtime.spec import TensorSpec
from ...inputs import Tokens
from ..tiles import padded_entries

MAX_CHUNK = 64
_MAX_CHUNK_ENTRIES = 8192  # an entry's number has 13 bits
_WALK_STAGE_BYTES = 34 * 1024
_SMALL_FIELDS_BYTES = 2048


class Chunking(NamedTuple):
    """The first four are as in csrc/memory/short_chunks/chunk.cuh, and the last as in slab.cuh."""

    C: int
    writes: int
    reads: int
    backward: bool
    walk_stages: int

    def kernel(self, file: str, name: str, /, **options: Any) -> CudaKernel:
        return cuda_kernel(
            f"memory/short_chunks/{file}.cu",
            name,
            CHUNK_TOKENS=self.C,
            PADDED_WRITES=self.writes,
            PADDED_READS=self.reads,
            FOR_BACKWARD=self.backward,
            **options,
        )

    @property
    def entries(self) -> int:
        """Of a token, as are the next two."""
        return self.writes + self.reads

    @property
    def terms(self) -> int:
        return self.writes if self.backward else self.entries

    @property
    def steps(self) -> int:
        return self.entries if self.backward else self.writes

    def shared_bytes(self, S: int) -> int:
        """A bound on what any of its kernels needs. The backward's two need the most."""
        C, slot_words = self.C, ceil_div(S, 32)
        pairs, per_write = 4 * C * (C + 4), 4 * C * self.writes
        preparing = 10 * C * self.entries + pairs + per_write + 8 * slot_words
        sweeping = 3 * 256 * C + 4 * C * self.entries + max(pairs, per_write) + 4 * slot_words
        sweeping += self.walk_stages * _WALK_STAGE_BYTES
        return max(preparing, sweeping) + _SMALL_FIELDS_BYTES


def choose_chunking(card: Card, x: Tokens[TensorSpec], S: int) -> Chunking | None:
    """For the forward. It is None if even the shortest chunks do not fit."""
    for C in (MAX_CHUNK, 32, 16):
        for walk_stages in (2, 1):
            chunking = Chunking(C, *padded_entries(x), False, walk_stages)
            fits = chunking.shared_bytes(S) <= card.shared_bytes
            if fits and C * chunking.entries <= _MAX_CHUNK_ENTRIES:
                return chunking
    return None
