"""Internal: argument checks, and the compiling and launching of the CUDA sources."""

__all__: list[str] = []
