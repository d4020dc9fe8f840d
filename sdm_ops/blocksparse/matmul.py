"""A stand-in for the `blocksparse.matmul` that Triton removed. Pickles name this module."""

import torch
from torch import Tensor

from ..runtime.checks import Checker
from ..runtime.value_checks import check_entries
from .functions import blocksparse_dds, blocksparse_dsd, blocksparse_sdd
from .layout import BlockLayout


class BlockSparseMatmul:
    """A stand-in for Triton's `blocksparse.matmul`: `op(a, b)` is `a @ b`, with one of them sparse.

    Args:
        layout: `[H, rows, cols]`, with 0 or 1 for each block. It describes a sparse operand as it
            is stored, before its `trans_` flag, and a sparse result as returned, after `trans_c`.
        block: A block's side: 16, 32, 64 or 128.
        mode: "sdd", "dsd" or "dds": which of the result, `a` and `b` is sparse.
        device: That of the operands.
        trans_a: Whether to transpose `a`.
        trans_b: Whether to transpose `b`.
        trans_c: Whether to transpose the result.

    Raises:
        ValueError: For a wrong `mode`, `block` or `layout`.

    Example:
        >>> op = BlockSparseMatmul(torch.eye(2)[None], 16, "sdd", "cpu")
        >>> op(torch.ones(1, 1, 32, 8), torch.ones(1, 1, 8, 32)).shape
        torch.Size([1, 2, 16, 16])
    """

    def __init__(
        self,
        layout: Tensor,
        block: int,
        mode: str,
        device: torch.device | str | int,
        trans_a: bool = False,
        trans_b: bool = False,
        trans_c: bool = False,
    ) -> None:
        check = Checker("BlockSparseMatmul", layout.device)
        if mode not in ("sdd", "dsd", "dds"):
            raise check.error("mode", "to be 'sdd', 'dsd' or 'dds'", repr(mode))
        check_entries(check.op, "layout", layout, (layout != 0) & (layout != 1), "to be 0 or 1")
        self.layout, self.block, self.mode = layout, block, mode
        self.trans_a, self.trans_b, self.trans_c = trans_a, trans_b, trans_c
        self._blocks = BlockLayout(layout != 0, block).to(device)

    def __call__(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """Dense operands are `[Z, H, ., .]`, and sparse ones `[Z, nnz, block, block]`.

        It is differentiable. `out` receives a copy of the result.
        """
        mode, trans_a, trans_b = self.mode, self.trans_a, self.trans_b
        if self.trans_c:  # (a @ b).T is b.T @ a.T
            a, b, trans_a, trans_b = b, a, not trans_b, not trans_a
            mode = mode[0] + mode[2] + mode[1]
        if mode == "dsd":
            result = blocksparse_dsd(a, b.mT if trans_b else b, self._blocks, trans_a)
        elif mode == "dds":
            result = blocksparse_dds(a.mT if trans_a else a, b, self._blocks, trans_b)
        else:
            result = blocksparse_sdd(a.mT if trans_a else a, b.mT if trans_b else b, self._blocks)
        if out is None:
            return result
        check = Checker("BlockSparseMatmul", result.device)
        check.tensor("out", out, None, [result.dtype])
        if out.shape != result.shape:
            raise check.error("out", f"of shape {list(result.shape)}", list(out.shape))
        return out.copy_(result)
