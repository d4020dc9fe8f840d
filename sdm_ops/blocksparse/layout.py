"""`BlockLayout`, and the functions that take one. docs/blocksparse.md is their reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from . import inputs, ops
from .index import Sizes, build


class BlockLayout:
    """Which blocks of `block` x `block` are stored: those of a boolean `mask [H, rows, cols]`.

    It lives on the mask's device. `index` and `sizes` are what `torch.ops.sdm.blocksparse_*` take.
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
        return Sizes(*self.sizes).block

    @property
    def shape(self) -> tuple[int, int, int]:
        """The mask's."""
        sizes = Sizes(*self.sizes)
        return sizes.H, sizes.rows, sizes.columns

    @property
    def nnz(self) -> int:
        """The number of stored blocks."""
        return Sizes(*self.sizes).blocks

    @property
    def device(self) -> torch.device:
        return self.index.device

    def __repr__(self) -> str:
        return f"BlockLayout({self.shape}, block={self.block}, nnz={self.nnz}, on {self.device})"

    def to(self, device: torch.device | str | int) -> "BlockLayout":
        return self._of([self.index.to(device=device)], self.sizes)

    def pack(self, dense: Tensor) -> Tensor:
        """The stored blocks of `dense [Z, H, ., .]`, in the order of `mask.nonzero()`."""
        given = (dense, ["rows", "columns"])
        inputs.check_operands("BlockLayout.pack", self.index, self.sizes, dense=given)
        return self._blocks_of(dense)[self._stored()]

    def unpack(self, values: Tensor) -> Tensor:
        """The dense form of `values [Z, nnz, block, block]`, with zeros between the blocks."""
        n = inputs.check_operands(
            "BlockLayout.unpack", self.index, self.sizes, values=(values, None)
        )
        dense = values.new_zeros(n["Z"], n["H"], n["rows"], n["columns"])
        self._blocks_of(dense)[self._stored()] = values
        return dense

    def _stored(self) -> tuple[Any, ...]:
        return slice(None), *self.index[: 3 * self.nnz].view(self.nnz, 3).unbind(1)

    def _blocks_of(self, dense: Tensor) -> Tensor:
        H, rows, columns = self.shape
        return dense.view(dense.shape[0], H, rows, self.block, columns, self.block).transpose(3, 4)


# So that a layout can be saved, and be an input of an exported program.
torch.serialization.add_safe_globals([BlockLayout])
_pytree.register_pytree_node(
    BlockLayout,
    lambda layout: ([layout.index], list(layout.sizes)),
    BlockLayout._of,
    serialized_type_name="sdm_ops.BlockLayout",
    flatten_with_keys_fn=lambda layout: (
        [(_pytree.GetAttrKey("index"), layout.index)],  # type: ignore[list-item]
        list(layout.sizes),
    ),
)


def _parts(op: str, layout: BlockLayout) -> tuple[Tensor, tuple[int, ...]]:
    if not isinstance(layout, BlockLayout):
        raise TypeError(f"{op}: expected layout to be a BlockLayout, got {type(layout).__name__}")
    return layout.index, layout.sizes


def blocksparse_sdd(a: Tensor, b: Tensor, layout: BlockLayout) -> Tensor:
    """The stored blocks of `a @ b`, both `[Z, H, ., .]`, as `[Z, nnz, block, block]`."""
    return ops.blocksparse_sdd(a, b, *_parts("blocksparse_sdd", layout))


def blocksparse_dsd(
    values: Tensor, b: Tensor, layout: BlockLayout, transpose: bool = False
) -> Tensor:
    """The sparse matrix of `values`, or its transpose, times `b [Z, H, ., N]`."""
    return ops.blocksparse_dsd(values, b, *_parts("blocksparse_dsd", layout), transpose)


def blocksparse_dds(
    a: Tensor, values: Tensor, layout: BlockLayout, transpose: bool = False
) -> Tensor:
    """`a [Z, H, M, .]` times the sparse matrix of `values`, or its transpose."""
    return ops.blocksparse_dds(a, values, *_parts("blocksparse_dds", layout), transpose)


def blocksparse_softmax(
    values: Tensor, layout: BlockLayout, scale: float = 1.0, causal: bool = False
) -> Tensor:
    """The softmax of `scale * values` along each row, over the stored entries.

    With `causal`, entries right of the diagonal count as absent, and come out as zeros.
    """
    return ops.blocksparse_softmax(values, *_parts("blocksparse_softmax", layout), scale, causal)
