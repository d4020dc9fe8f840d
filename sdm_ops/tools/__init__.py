"""Internal: the `sdm-ops` command, and what it runs."""

__all__: list[str] = []
