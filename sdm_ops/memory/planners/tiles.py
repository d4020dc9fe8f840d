"""How the memory kernels divide their work: pure functions of shapes, strides and dtypes."""

import torch

from ...runtime.cuda_kernel import Setting
from ...runtime.sizes import ceil_div, next_power_of_two, round_up
from ...runtime.spec import TensorSpec
from ..inputs import Tokens

MIN_CHUNK = 128  # and the diagonal blocks of a chunk's matrices
MAX_CHUNK = 2048
_WIDE_ROWS = 512


def chunk_size(T: int, S: int, W: int, D: int) -> int:
    """Long enough to write each slot a few times, so that rows are reused from L2.

    The wider the rows, the more that saves against the cost of preparing a chunk.
    """
    writes_per_slot = 4 if D >= _WIDE_ROWS else 2
    wanted = next_power_of_two(writes_per_slot * S // W)
    return max(MIN_CHUNK, min(MAX_CHUNK, wanted, next_power_of_two(T)))


def operand_dtype(values: torch.dtype) -> torch.dtype:
    """That of the dense products' operands.

    With a hot slot, a reading is a sum of a whole chunk's terms that nearly cancel, which
    bfloat16's 8 bits do not survive.
    """
    return torch.float32 if values == torch.float32 else torch.float16


def matmul_tile(operand: torch.dtype, outputs: int, columns: int) -> tuple[int, int, int]:
    """A dense product's square tile, its depth and its stages. Small ones fill more SMs."""
    if operand != torch.float32 and outputs >= 128**3 and columns >= 128:
        return 128, 64, 3
    return 64, 128 // operand.itemsize, 4


def vector_width(bank: TensorSpec, lanes: int = 32) -> int:
    """The columns that a lane moves at once: all that alignment allows, with work for `lanes`."""
    return min(
        bank.alignment() // bank.itemsize, next_power_of_two(ceil_div(bank.shape[-1], lanes))
    )


def padded_entries(x: Tokens[TensorSpec]) -> tuple[int, int]:
    """W and R in whole warps, so that nearby values share their kernels."""
    return round_up(x.k.shape[-1], 32), round_up(x.q.shape[-1], 32)


def input_types(x: Tokens[TensorSpec]) -> dict[str, Setting]:
    return {
        "WriteSlot": x.k_idx.dtype,
        "Key": x.k.dtype,
        "Beta": x.beta.dtype,
        "Gate": x.g.dtype,
        "ReadSlot": x.q_idx.dtype,
        "Query": x.q.dtype,
    }
