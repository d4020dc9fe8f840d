"""Internal: what connects the ops to other libraries."""

__all__: list[str] = []
