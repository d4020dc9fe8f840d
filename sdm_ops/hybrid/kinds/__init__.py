"""The kinds of layer. To add one, write its file and list it here."""

from ..architecture import Architecture
from .attention import Attention
from .delta import LinearAttention
from .kind import Kind
from .memory import Memory

KINDS: list[type[Kind]] = [Memory, LinearAttention, Attention]


def kind_of(architecture: Architecture, index: int) -> type[Kind]:
    """The first kind that claims this layer."""
    return next(kind for kind in KINDS if kind.claims(architecture, index))
