"""Which of the two chunked forms a call takes. docs/memory-kernels.md has the measurements.

Short chunks cost little to prepare, but a block takes a whole sequence by itself, and rows move to
and from GPU memory more often. So they suit many narrow streams. Long chunks suit the rest.
"""

from ...runtime.device import Card
from ...runtime.spec import TensorSpec
from ..inputs import Tokens
from .short_chunks.chunking import choose_chunking

_MIN_STREAMS = 8  # below this, too few blocks are at work
_MAX_COLUMNS = 512  # past this, moving rows costs more than preparing long chunks
_FEW_TOKENS = 512  # up to this, the many launches of long chunks cost more than either


def can_take_short_chunks(card: Card, bank: TensorSpec, x: Tokens[TensorSpec]) -> bool:
    """Their sums are as precise as 16-bit values need, and their rows move 16 bytes at a time."""
    S, D = bank.shape[-2:]
    return x.v.itemsize == 2 and D % 8 == 0 and choose_chunking(card, x, S) is not None


def prefers_short_chunks(B: int, T: int, H: int, D: int) -> bool:
    return D <= _MAX_COLUMNS and (B * H >= _MIN_STREAMS or T <= _FEW_TOKENS)


def takes_short_chunks(card: Card, bank: TensorSpec, x: Tokens[TensorSpec]) -> bool:
    """A forward and its backward get the same answer, as the form of their residuals needs."""
    return prefers_short_chunks(*x.v.shape) and can_take_short_chunks(card, bank, x)
