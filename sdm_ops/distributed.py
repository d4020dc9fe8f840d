"""Importing this module lets the ops take DTensors. docs/distributed.md is its reference."""

from .integrations import dtensor as dtensor
from .integrations.tensor_parallel import MemoryParallel

__all__ = ["MemoryParallel"]
