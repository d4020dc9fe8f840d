"""Importing this module lets the ops take DTensors. docs/distributed.md is its reference."""

from .integrations import dtensor as dtensor

__all__: list[str] = []
