"""`BlockLayout`. Pickles name this module. docs/blocksparse.md is its reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import Checker
from ..runtime.torch_internals import GetAttrKey, register_pytree_node
from . import inputs
from .index import PADDED_FORMAT, Sizes, build, padded_sizes
from .ops import _blocksparse_index


class BlockLayout:
    """Which blocks of a block-sparse matrix are stored. It lives on its mask's device.

    Without a `capacity`, building one synchronises, so do it outside compiled code and graphs. It
    then passes through both, and can be saved. `index` and `sizes` are what
    `torch.ops.sdm.blocksparse_*` take for it.

    Args:
        mask: `[H, rows, cols]`, boolean, with an element for each block of each head.
        block: A block's side: 16, 32, 64 or 128.
        capacity: The most blocks that the mask may have, in all its heads. The layout is then built
            on the device, inside compiled code and graphs too. Sparse operands have this many
            blocks: the unused ones come last, are never read, and are zeros in a result.

    Raises:
        ValueError: For a wrong shape or `block`, or a mask past the size limits. On the CPU, also
            for one past its capacity. On a GPU that makes every result with this layout NaN.
        TypeError: If the mask is not boolean, or `capacity` is no integer, as a tensor is not.

    Example:
        >>> BlockLayout(torch.ones(2, 4, 4, dtype=torch.bool).tril(), 32)
        BlockLayout((2, 4, 4), block=32, nnz=20, on cpu)
    """

    index: Tensor
    sizes: tuple[int, ...]

    def __init__(self, mask: Tensor, block: int, capacity: int | None = None) -> None:
        if capacity is None:
            inputs.check_mask(Checker("BlockLayout", mask.device), mask, block, None)
            self.index, sizes = build(mask, block)
        else:
            inputs.check_integers(block=block, capacity=capacity)
            self.index = _blocksparse_index(mask, block, capacity)
            sizes = padded_sizes(mask.shape, block, capacity)
        self.sizes = tuple(sizes)

    @classmethod
    def _of(cls, tensors: Any, sizes: Sequence[int]) -> "BlockLayout":
        layout = cls.__new__(cls)
        (layout.index,), layout.sizes = tensors, tuple(sizes)
        return layout

    @property
    def block(self) -> int:
        """A block's side."""
        return Sizes(*self.sizes).block

    @property
    def shape(self) -> tuple[int, int, int]:
        """The mask's: heads, rows of blocks and columns of blocks."""
        sizes = Sizes(*self.sizes)
        return sizes.H, sizes.rows, sizes.columns

    @property
    def nnz(self) -> int:
        """The number of stored blocks, or the capacity if there is one."""
        return Sizes(*self.sizes).blocks

    @property
    def device(self) -> torch.device:
        """That of the index, which must be that of the operands."""
        return self.index.device

    def __repr__(self) -> str:
        return f"BlockLayout({self.shape}, block={self.block}, nnz={self.nnz}, on {self.device})"

    def to(self, device: torch.device | str | int) -> "BlockLayout":
        """The same layout on another device."""
        return self._of([self.index.to(device=device)], self.sizes)

    def pack(self, dense: Tensor) -> Tensor:
        """The stored blocks of `dense [Z, H, rows * block, cols * block]`. It is differentiable.

        The result is `[Z, nnz, block, block]`, in the order of `mask.nonzero()`.
        """
        check, dims = Checker("BlockLayout.pack", dense.device), inputs.dense("rows", "columns")
        inputs.check_operands(check, self.index, self.sizes, dense=(dense, dims))
        values = self._blocks_of(dense)[self._stored()]
        if self.sizes[0] != PADDED_FORMAT:
            return values
        is_used, fits = self._use()
        return values.where(is_used[:, None, None], 0).where(fits, torch.nan)

    def unpack(self, values: Tensor) -> Tensor:
        """The dense form of `values [Z, nnz, block, block]`, with zeros between the blocks."""
        check = Checker("BlockLayout.unpack", values.device)
        inputs.check_operands(check, self.index, self.sizes, values=(values, inputs.SPARSE))
        shape = [check.sizes[dim] for dim in inputs.dense("rows", "columns")]
        if self.sizes[0] != PADDED_FORMAT:
            dense = values.new_zeros(shape)
            self._blocks_of(dense)[self._stored()] = values
            return dense
        # Unused blocks go to one more head, which is dropped.
        (is_used, fits), (every, head, row, column) = self._use(), self._stored()
        dense = values.new_zeros(shape[0], shape[1] + 1, *shape[2:])
        self._blocks_of(dense)[every, head.where(is_used, shape[1]), row, column] = values
        return dense[:, :-1].where(fits, torch.nan)

    def _use(self) -> tuple[Tensor, Tensor]:
        """Whether each block is in use, and whether the mask was within its capacity."""
        H, rows, _ = self.shape
        count = self.index[3 * self.nnz + H * rows]
        return torch.arange(self.nnz, device=self.device) < count, count <= self.nnz

    def _stored(self) -> tuple[Any, ...]:
        return slice(None), *self.index[: 3 * self.nnz].view(self.nnz, 3).unbind(1)

    def _blocks_of(self, dense: Tensor) -> Tensor:
        _, rows, columns = self.shape
        return dense.view(*dense.shape[:2], rows, self.block, columns, self.block).transpose(3, 4)


# So that a layout can be saved, and be an input of an exported program.
torch.serialization.add_safe_globals([BlockLayout])
register_pytree_node(
    BlockLayout,
    lambda layout: ([layout.index], list(layout.sizes)),
    BlockLayout._of,
    serialized_type_name="sdm_ops.BlockLayout",
    flatten_with_keys_fn=lambda layout: (
        [(GetAttrKey("index"), layout.index)],
        list(layout.sizes),
    ),
)
