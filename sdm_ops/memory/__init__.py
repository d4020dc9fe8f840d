"""Sparse delta memory. Its public names are exported by `sdm_ops`."""

__all__: list[str] = []
