"""Internal: FP8 block-scaled matrix products."""

__all__: list[str] = []
