"""How the kernels for dense pools are told of a compact one."""

from typing import NamedTuple

from ...runtime.spec import TensorSpec


class SlotMap(NamedTuple):
    """As in csrc/memory/compact/slot_map.cuh. With it, the pool is a view of the heap.

    Every slot that the call commits has a place already.
    """

    places: TensorSpec | None = None  # [P, H, S]
    initial: TensorSpec | None = None  # [H, S, D], with the heap's dtype and alignment

    @property
    def is_compact(self) -> bool:
        return self.places is not None


class Sources(NamedTuple):
    """The same for decoding, as in csrc/memory/decode.cu."""

    of_writes: TensorSpec | None = None  # [B, T, H, W]
    of_reads: TensorSpec | None = None  # [B, T, H, R]
    initial: TensorSpec | None = None  # [H, S, D], in any dtype


DENSE, NO_SOURCES = SlotMap(), Sources()
