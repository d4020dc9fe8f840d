"""The kinds of layer. To add one, write its file and list it here."""

from ..architecture import Architecture
from .attention import Attention
from .delta import LinearAttention
from .kind import Kind
from .memory import Memory

KINDS: list[type[Kind]] = [Memory, LinearAttention, Attention]


def kinds_of(architecture: Architecture, index: int) -> list[type[Kind]]:
    """The first kind that claims this layer, and then a memory if one stands beside it."""
    first, *others = (kind for kind in KINDS if kind.claims(architecture, index))
    is_beside = first is Memory and architecture.memory_placement == "beside"
    return [others[0], Memory] if is_beside else [first]
