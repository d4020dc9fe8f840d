"""The entry point of the `sdm-ops` command."""

from .tools.cli import main

__all__ = ["main"]
