"""Importing this package lets the ops take DTensors. docs/distributed.md is its reference."""

from . import dtensor as dtensor
from .tensor_parallel import MemoryParallel

__all__ = ["MemoryParallel"]
