"""One example call of each op, for `inspect`, the bench, the contract suite and the compile test.

An example's parameters are its options in `sdm-ops inspect`, but for those that are keyword-only.
It returns valid arguments for `torch.ops.sdm`, by name.
"""

from . import attention, blocksparse, delta, gemm, memory  # noqa: F401, since they register
from .example import EXAMPLES, Draw

__all__ = ["EXAMPLES", "Draw"]
