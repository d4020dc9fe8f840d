"""Internal: plans the chunked delta rule. docs/memory-kernels.md has the maths."""

__all__: list[str] = []
