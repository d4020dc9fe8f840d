"""Internal: paged attention."""

__all__: list[str] = []
