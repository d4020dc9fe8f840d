"""The chunked form in Triton: for float32 tokens, and for other cards than Hopper."""

from .stages import PortableStages

__all__ = ["PortableStages"]
