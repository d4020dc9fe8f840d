"""`CompactPool`: banks that hold only the slots that their requests have written."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...runtime.checks import error_message
from ..inputs import MAX_SLOTS
from .layout import MAX_CAPACITY, UNWRITTEN, Layout, RowStatus

_BY_ROW = "places", "used", "status"


def _check_size(name: str, size: int, low: int, high: int) -> None:
    if not isinstance(size, int) or not low <= size <= high:
        expected = f"to be an integer from {low} to {high}"
        raise ValueError(error_message("CompactPool", name, expected, size))


class CompactPool:
    """Banks whose written slots share one heap. Get one from `layer.new_pool(n, capacity=...)`.

    A slot that a row has never written takes no room, and is read from the layer's own initial
    bank. Each row also has a map, of 4 bytes for each slot.

    Attributes:
        tensors: All that it allocates. The ops change these in place, and only `grow` moves any.

    Example:
        >>> layer = SparseDeltaMemory(MemoryConfig(64, 2, 256, num_writes=8, num_reads=8))
        >>> pool = layer.new_pool(2, capacity=100)
        >>> y = layer.step(torch.randn(1, 1, 64), pool, torch.tensor([1]))
        >>> pool.used.tolist()
        [0, 16]
    """

    def __init__(
        self, tensors: Layout[Tensor], initial_bank: Callable[[], Tensor] | None = None
    ) -> None:
        self.tensors, self._initial_bank = tensors, initial_bank

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
        initial_bank: Callable[[], Tensor] | None = None,
    ) -> "CompactPool":
        """With the `shape` of a dense pool. Layers of that shape may each use rows of their own."""
        n, H, S, D = shape
        _check_size("capacity", capacity, 0, MAX_CAPACITY)
        _check_size("H * S, the slots of a row,", H * S, 1, MAX_SLOTS)
        heap = torch.empty(capacity, D, dtype=dtype, device=device)
        sizes = (n, H, S), capacity, 1, n, n
        tables = (torch.empty(size, dtype=torch.int32, device=device) for size in sizes)
        pool = cls(Layout(heap, *tables), initial_bank)
        pool.clear()
        return pool

    def __len__(self) -> int:
        return len(self.used)

    def __repr__(self) -> str:
        return f"CompactPool(shape={list(self.shape)}, capacity={self.capacity}, {self.dtype})"

    @property
    def shape(self) -> torch.Size:
        """That of the dense pool that it stands for: `[n, H, S, D]`."""
        return self.tensors.places.shape + self.tensors.heap.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors.heap.dtype

    @property
    def device(self) -> torch.device:
        return self.tensors.heap.device

    @property
    def capacity(self) -> int:
        """The written slots that it has room for, in all rows together."""
        return self.tensors.heap.shape[0]

    @property
    def used(self) -> Tensor:
        """The slots that each row holds: int32 `[n]`, on the device. Do not write to it."""
        return self.tensors.used

    @property
    def status(self) -> Tensor:
        """Each row's `RowStatus`, which says why its request got NaN: int32 `[n]`."""
        return self.tensors.status

    @property
    def nbytes(self) -> int:
        """All that it allocates."""
        return sum(x.nbytes for x in self.tensors)

    def some_rows(self, first: int, count: int) -> "CompactPool":
        """A pool of these rows, on the same heap. Do not `grow` or `clear` it, or grow this one."""
        by_row = {n: getattr(self.tensors, n).narrow(0, first, count) for n in _BY_ROW}
        return CompactPool(self.tensors._replace(**by_row))

    def clear(self) -> None:
        """Resets every row, whatever the tensors hold."""
        x = self.tensors
        x.places.fill_(UNWRITTEN)
        torch.arange(self.capacity, out=x.free_places)
        x.free_count.fill_(self.capacity)
        x.used.zero_()
        x.status.fill_(RowStatus.READY)

    def grow(self, capacity: int) -> None:
        """Moves to a larger heap, with no synchronising. A CUDA graph must be captured again."""
        _check_size("capacity", capacity, self.capacity, MAX_CAPACITY)
        x = self.tensors
        heap = x.heap.new_empty(capacity, x.heap.shape[1])
        heap[: self.capacity] = x.heap
        added = torch.arange(self.capacity, capacity, dtype=torch.int32, device=self.device)
        free_places, free_count = torch.cat([added, x.free_places]), x.free_count + len(added)
        self.tensors = x._replace(heap=heap, free_places=free_places, free_count=free_count)

    @torch.no_grad()
    def to_dense(self, bank: Tensor | None = None) -> Tensor:
        """The banks, `[n, H, S, D]`. A row that could not be restored is NaN.

        Args:
            bank: The initial bank, `[H, S, D]`. By default it is that of the pool's layer.
        """
        if bank is None:
            if self._initial_bank is None:
                raise ValueError("CompactPool.to_dense: expected a bank, since it has no layer")
            bank = self._initial_bank()
        heap, places = self.tensors[:2]
        dense = heap.new_empty(self.shape).copy_(bank)
        dense[places >= 0] = heap[places[places >= 0]]
        dense[self.status >= RowStatus.NOT_RESTORED] = torch.nan
        return dense
