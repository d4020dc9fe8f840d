"""`BlockLayout`. Pickles name this module. docs/blocksparse.md is its reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import Checker
from ..runtime.torch_internals import GetAttrKey, register_pytree_node
from . import inputs
from .index import Sizes, build


class BlockLayout:
    """Which blocks of a block-sparse matrix are stored. It lives on its mask's device.

    Building one synchronises, so do it outside compiled code and graphs. It then passes through
    both, and can be saved. `index` and `sizes` are what `torch.ops.sdm.blocksparse_*` take for it.

    Args:
        mask: `[H, rows, cols]`, boolean, with an element for each block of each head.
        block: A block's side: 16, 32, 64 or 128.

    Raises:
        ValueError: For a wrong shape or `block`, or a mask past the size limits.
        TypeError: If the mask is not boolean.

    Example:
        >>> BlockLayout(torch.ones(2, 4, 4, dtype=torch.bool).tril(), 32)
        BlockLayout((2, 4, 4), block=32, nnz=20, on cpu)
    """

    index: Tensor
    sizes: tuple[int, ...]

    def __init__(self, mask: Tensor, block: int) -> None:
        inputs.check_mask(mask, block)
        self.index, sizes = build(mask, block)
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
        """The number of stored blocks."""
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
        return self._blocks_of(dense)[self._stored()]

    def unpack(self, values: Tensor) -> Tensor:
        """The dense form of `values [Z, nnz, block, block]`, with zeros between the blocks."""
        check = Checker("BlockLayout.unpack", values.device)
        inputs.check_operands(check, self.index, self.sizes, values=(values, inputs.SPARSE))
        dense = values.new_zeros([check.sizes[dim] for dim in inputs.dense("rows", "columns")])
        self._blocks_of(dense)[self._stored()] = values
        return dense

    def _stored(self) -> tuple[Any, ...]:
        return slice(None), *self.index[: 3 * self.nnz].view(self.nnz, 3).unbind(1)

    def _blocks_of(self, dense: Tensor) -> Tensor:
        H, rows, columns = self.shape
        return dense.view(dense.shape[0], H, rows, self.block, columns, self.block).transpose(3, 4)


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
