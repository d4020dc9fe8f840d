"""How the kernels divide their work: pure functions of shapes, strides and dtypes."""

import torch
from torch import Tensor

from ..runtime.cuda import Macro
from ..runtime.sizes import alignment, power_of_two
from .inputs import Tokens

BLOCK = 128  # the diagonal blocks of a chunk's matrices, and the smallest chunk


def chunk_size(T: int, S: int, W: int, D: int) -> int:
    """Long enough to write each slot a few times, so that rows are reused from L2. The wider the
    rows, the more that saves against the cost of planning."""
    writes = 4 if D >= 512 else 2
    return max(BLOCK, min(2048, power_of_two(writes * S // W), power_of_two(T)))


def work_dtype(v: Tensor) -> torch.dtype:
    """The type of matrix operands. With a hot slot, a reading is a sum of a whole chunk's terms
    that nearly cancel, which bfloat16's 8 bits do not survive."""
    return torch.float32 if v.dtype == torch.float32 else torch.float16


def vector_width(bank: Tensor, lanes: int = 32) -> int:
    """The columns that a lane moves at once: as many as alignment allows, up to 16 bytes, but no
    more than leaves work for `lanes` lanes."""
    return min(alignment(bank) // bank.itemsize, power_of_two(-(-bank.shape[-1] // lanes)))


def entry_macros(x: Tokens) -> dict[str, int]:
    """Entries come in groups of 32, so nearby values of W and R share their kernels."""
    return {"WRITES": -(-x.k.shape[-1] // 32) * 32, "READS": -(-x.q.shape[-1] // 32) * 32}


def input_macros(x: Tokens) -> dict[str, Macro]:
    names = ("WriteSlot", "Key", "Value", "Beta", "Gate", "ReadSlot", "Query")
    return {name: tensor.dtype for name, tensor in zip(names, x, strict=True)}
